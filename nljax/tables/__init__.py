"""Real attack logs and choice data: read a table, build a model from its columns, report a fit."""
