"""Benchmarks. The NumPy and SciPy baselines are in `tests.references`."""
