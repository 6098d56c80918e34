"""`jax.vmap` of one run against a jitted batch. Run with `python -m benchmarks.transformations`."""

import functools

import jax
import numpy as np

import nljax as nl
from benchmarks.common import build_instance, print_header, print_row, time_interleaved

ATTACKS = 10**9
COUNTS_PER_BATCH = {nl.sample: 10**7, nl.closed_form: 10**7, nl.gls: 3 * 10**6, nl.mle: 3 * 10**5}
"""Enough for about a tenth of a second."""


def prepare_sampling(model, coverage, runs):
    keys = jax.random.split(jax.random.key(0), runs)
    batch = jax.jit(lambda key: nl.sample(key, model, coverage, ATTACKS, runs))
    mapped = jax.jit(jax.vmap(lambda key: nl.sample(key, model, coverage, ATTACKS)))
    np.testing.assert_array_equal(batch(keys[0])[0], mapped(keys)[0])
    return functools.partial(batch, keys[0]), functools.partial(mapped, keys)


def prepare_estimation(estimator, model, coverage, runs):
    def estimate_model(counts):
        return estimator(counts, coverage, model.nests).model

    counts = nl.sample(jax.random.key(0), model, coverage, ATTACKS, runs)
    batch, mapped = jax.jit(estimate_model), jax.jit(jax.vmap(estimate_model))
    np.testing.assert_allclose(batch(counts).w, mapped(counts).w, rtol=1e-6)
    return functools.partial(batch, counts), functools.partial(mapped, counts)


def main():
    print_header("call", "nests × targets", "batch, ms", "vmap, ms", "ratio")
    for function, counts in COUNTS_PER_BATCH.items():
        prepare = functools.partial(prepare_estimation, function)
        if function is nl.sample:
            prepare = prepare_sampling
        for shape in ("2x2", "5x6", "20x10"):
            model, coverage = build_instance(shape)
            calls = prepare(model, coverage, counts // coverage.size)
            batch_ms, vmap_ms = 1e3 * time_interleaved(*calls)
            print_row(function.__name__, shape, batch_ms, vmap_ms, f"{vmap_ms / batch_ms:.2f}")


if __name__ == "__main__":
    main()
