"""Convergence studies, tournaments and sample sizes: one trial each, for `montecarlo` to run."""
