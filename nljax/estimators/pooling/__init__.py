"""The pooled attacker, whose targets share what few attacks show."""
