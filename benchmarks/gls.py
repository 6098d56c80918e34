"""A `gls` study against batched NumPy on every core. Run with `python -m benchmarks.gls`."""

import itertools

import jax
import numpy as np

import nljax as nl
from benchmarks.common import (
    SHAPES,
    build_instance,
    open_process_pool,
    print_header,
    print_row,
    run_reference_study,
    time_call,
    time_first_call,
    to_reference_arguments,
)
from tests.references import gls_reference

SAMPLES = 10**9


def report_studies(pool):
    print_header("nests", "γ", "ns a run", "× NumPy, all cores", "mse of w over the bound")
    for shape, known_gamma in itertools.product(SHAPES, (True, False)):
        model, coverage = build_instance(shape)
        runs = 2 * 10**7 // coverage.size
        options = {
            "runs": runs,
            "estimators": ["gls"],
            "known_gamma": known_gamma,
            "progress": False,
        }
        seconds, result = time_call(nl.study, model, coverage, SAMPLES, **options)
        arguments = to_reference_arguments(model, coverage), SAMPLES, runs // 10, known_gamma
        numpy_seconds, mse = time_call(
            run_reference_study, pool, gls_reference.run_study, *arguments
        )
        w = result.sel(parameter="w").squeeze()
        assert abs(w.mse - mse[0]) < 5 * np.sqrt(11) * w.mse_stderr, (w.mse.item(), mse[0])
        ratio = f"{(w.mse / w.crlb).item():.3f}"
        gamma_label = "known" if known_gamma else "learned"
        print_row(shape, gamma_label, seconds / runs * 1e9, 10 * numpy_seconds / seconds, ratio)


def report_large_fits():
    print_header("targets in nests of 100", "ms a fit")
    for nest_count in (100, 1000):
        model, coverage = nl.examples.random_instance([100] * nest_count)
        counts = nl.sample(jax.random.key(0), model, coverage, 10**10)
        seconds, fit = time_call(nl.gls, counts, coverage, model.nests)
        assert fit.ok
        print_row(100 * nest_count, 1e3 * seconds)


if __name__ == "__main__":
    with open_process_pool() as pool:
        report_studies(pool)
    report_large_fits()
    print_header("nests", "first study, seconds")
    print_row(
        "2x2",
        time_first_call(
            "case = build_instance('2x2')", "nl.study(*case, 10**6, estimators=['gls'])"
        ),
    )
