"""NumPy and SciPy oracles, which the tests and the benchmarks compare nljax with."""
