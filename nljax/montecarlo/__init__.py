"""The Monte Carlo engine: mergeable summaries, workers and checkpoints for any trial."""
