"""Estimators for the paper's model: two levels, with a slope and a constant per target."""
