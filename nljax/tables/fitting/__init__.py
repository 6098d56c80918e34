"""Turn the options of `fit` into a model specification, and estimate it."""
