"""`nl.study` against NumPy and plain JAX. Run with `python -m benchmarks.study`."""

import functools
import itertools
from statistics import geometric_mean

import jax
import jax.numpy as jnp
import numpy as np

import nljax as nl
from benchmarks.common import (
    LARGE_SHAPES,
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
from nljax._backend.device import count_cores
from tests.references import numpy_reference

COUNTS_PER_TIMING = 3 * 10**7 * count_cores()
"""Counts that nljax draws in one timing. The slower programs draw fewer; times are per run."""


@functools.partial(jax.jit, static_argnames=("runs", "known_gamma"))
def run_plain_jax(model, coverage, samples, runs, known_gamma):
    """`jax.random.multinomial` under `vmap`, then nljax's closed form: each run's error in w."""
    probs = model.probs(coverage)
    keys = jax.random.split(jax.random.key(0), runs)
    counts = jax.vmap(lambda key: jax.random.multinomial(key, samples, probs))(keys)
    fit = nl.closed_form(counts, coverage, model.nests, gamma=model.gamma if known_gamma else None)
    return ((fit.model.w - model.w) ** 2).mean(-1)


def check_agreement(result, numpy_mse, numpy_runs, jax_errors):
    """Means are compared where they are stable, and the median always."""
    summary = result.sel(estimator="closed_form", parameter="w").squeeze()
    stderr = summary.mse_stderr.item() * np.sqrt(1 + result.runs / numpy_runs)
    if summary.mse_stderr < 0.005 * summary.mse:
        assert abs(summary.mse - numpy_mse[0]) < 5 * stderr, (summary.mse.item(), numpy_mse[0])
    require_same_median(result, jax_errors)


def require_same_median(result, jax_errors):
    median = result.error_quantile.sel(parameter="w", level=0.5).item()
    errors = jax_errors[jnp.isfinite(jax_errors)]
    fraction_below = (errors < median).mean()
    assert abs(fraction_below - 0.5) < 0.02 + 2.5 / np.sqrt(len(errors)), fraction_below


def compare_with_baselines(pool, shape, samples, known_gamma):
    """Nanoseconds per run of nljax and its three baselines; None if 5% or more of the runs fail."""
    model, coverage = build_instance(shape)
    arrays, runs = to_reference_arguments(model, coverage), COUNTS_PER_TIMING // coverage.size
    run_study = functools.partial(
        nl.study, model, coverage, samples, known_gamma=known_gamma, progress=False
    )
    if run_study(runs=min(runs // 10, 2000)).failed.item() >= 0.05:
        return None
    seconds, result = time_call(run_study, runs=runs)
    numpy_seconds, _ = time_call(
        numpy_reference.run_study, 0, *arrays, samples, runs // 20, known_gamma
    )
    pool_seconds, mse = time_call(
        run_reference_study,
        pool,
        numpy_reference.run_study,
        arrays,
        samples,
        runs // 10,
        known_gamma,
    )
    jax_seconds, errors = time_call(
        run_plain_jax, model, coverage, float(samples), runs // 100, known_gamma
    )
    check_agreement(result, mse, runs // 10, errors)
    return (
        np.array([seconds, 20 * numpy_seconds, 10 * pool_seconds, 100 * jax_seconds]) / runs * 1e9
    )


def main():
    print_header(
        "nests", "attacks", "γ", "ns a run", "× NumPy", "× NumPy, all cores", "× plain JAX"
    )
    ratios, shapes = [], SHAPES | LARGE_SHAPES
    with open_process_pool() as pool:
        for shape, power, known_gamma in itertools.product(shapes, (3, 6, 9), (True, False)):
            if (times := compare_with_baselines(pool, shape, 10**power, known_gamma)) is not None:
                ratios.append(times[1:] / times[0])
                gamma_label = "known" if known_gamma else "learned"
                print_row(shape, f"1e{power}", gamma_label, times[0], *ratios[-1])
    print_row("geometric mean", "", "", "", *map(geometric_mean, np.transpose(ratios)))
    print_row("minimum", "", "", "", *np.min(ratios, axis=0))
    print_header("nests", "first call, seconds")
    for shape in ("2x2", "100x100"):
        print_row(
            shape, time_first_call(f"case = build_instance({shape!r})", "nl.study(*case, 10**6)")
        )


if __name__ == "__main__":
    main()
