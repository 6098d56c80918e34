"""The backend: batching, compilation and device limits. Nothing in it changes an answer.

The rest of nljax is written for one run, in ordinary `jax.numpy`, and `batching.map_runs` batches
it. `python -m benchmarks.optimizations` times each optimization alone.
"""
