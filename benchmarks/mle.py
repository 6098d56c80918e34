"""Batched `nl.mle` against SciPy on every core. Run with `python -m benchmarks.mle`."""

import functools
import itertools

import jax
import numpy as np

import nljax as nl
from benchmarks.common import (
    build_instance,
    open_process_pool,
    print_header,
    print_row,
    time_call,
    time_first_call,
)
from nljax._backend.device import count_cores
from tests.references import scipy_reference

RUNS, SCIPY_RUNS = 8192, 50
TOLERANCE = 1e-4
"""Log-likelihoods that differ by less count as equal."""


def compare_with_scipy(shape, samples, pool):
    model, coverage = build_instance(shape)
    nests = model.nests.of_target
    counts = nl.sample(jax.random.key(0), model, coverage, samples, runs=RUNS)
    default_seconds, default_fit = time_call(nl.mle, counts, coverage, model.nests)
    single_start_seconds, single_start_fit = time_call(
        nl.mle, counts, coverage, model.nests, starts=1
    )
    run_indices = np.flatnonzero(single_start_fit.ok)[:SCIPY_RUNS]
    tables, coverage = np.array(counts[run_indices], float), np.array(coverage)

    def compute_shortfalls(fit):
        model = jax.device_get(fit.model)
        params = zip(*(x[run_indices] for x in (model.w, model.c, model.gamma)), strict=True)
        return [
            scipy_reference.compute_deviance(table, coverage, w, c, gamma, nests)
            for table, (w, c, gamma) in zip(tables, params, strict=True)
        ]

    expected = compute_shortfalls(single_start_fit)
    starts = [np.full(model.nests.count, 0.505)]  # The midpoint of mu's bounds, as in nljax.
    # SciPy gets the loosest tolerance at which it matches on four runs in five; from one start,
    # the rest may end on different local maxima.
    for ftol in (1e-4, 1e-6, 1e-8, 1e-10, 1e-14):
        fit_scipy = functools.partial(
            scipy_reference.fit_mle, x=coverage, nests=nests, mu_starts=starts, ftol=ftol
        )
        shortfalls = np.array([fit_scipy(table) for table in tables])
        if np.mean(shortfalls - expected < TOLERANCE) >= 0.8:
            break
    gap = shortfalls - compute_shortfalls(default_fit)
    assert np.mean(gap > -TOLERANCE) >= 0.8, "SciPy found higher likelihoods"
    all_tables = list(tables) * count_cores()
    scipy_seconds, _ = time_call(
        lambda: list(pool.map(fit_scipy, all_tables, chunksize=len(tables)))
    )
    default_us, single_start_us = 1e6 * default_seconds / RUNS, 1e6 * single_start_seconds / RUNS
    scipy_us = 1e6 * scipy_seconds / len(all_tables)
    shares = default_fit.ok.mean(), np.mean(gap >= TOLERANCE), np.mean(gap <= -TOLERANCE)
    share_cells = (f"{share:.1%}" for share in shares)
    return default_us, single_start_us, scipy_us, scipy_us / default_us, *share_cells


def main():
    print_header(
        "nests",
        "attacks",
        "µs a fit",
        "one start",
        "SciPy",
        "×",
        "ok",
        "SciPy lower",
        "SciPy higher",
    )
    with open_process_pool() as pool:
        for shape, power in itertools.product(("2x2", "5x6"), (3, 5, 7, 9)):
            print_row(shape, f"1e{power}", *compare_with_scipy(shape, 10**power, pool))
    print_header("nests", "first call, seconds")
    for shape in ("2x2", "20x10"):
        setup = (
            f"model, coverage = build_instance({shape!r}); "
            "counts = nl.sample(jax.random.key(0), model, coverage, 10**6, 1000)"
        )
        print_row(shape, time_first_call(setup, "nl.mle(counts, coverage, model.nests)"))


if __name__ == "__main__":
    main()
