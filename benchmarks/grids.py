"""A grid against one point with the same total runs. Run with `python -m benchmarks.grids`."""

import functools
import re
import sys

import jax
import numpy as np

import nljax as nl
from benchmarks.common import build_instance, print_header, print_row, time_interleaved

SAMPLES = 10**9
GRIDS = (50, 64), (50, 1000), (316, 64), (316, 100), (64, 10), (316, 10), (316, 1)
"""The levels of each of two factors, and the runs at each point."""


def run_study(estimator, levels, runs):
    """The errors in w over a γ grid. With γ known, every point of the grid is identified."""
    options = {"estimators": [estimator], "known_gamma": True, "progress": False}
    grid = dict.fromkeys([0, 1], levels)
    result = nl.study(*build_instance("2x2"), SAMPLES, runs=runs, gamma_grid=grid, **options)
    return result.error_quantile.sel(parameter="w").values[0, :, :, 0]


def run_t_test(key, shift, scale):
    draws = shift + scale * jax.random.normal(key, (5,))
    return {"t": draws.mean() / draws.std(ddof=1) * 5**0.5}


def run_simulation(levels, runs):
    grid = {"shift": levels, "scale": levels}
    return nl.simulate(run_t_test, grid, runs=runs, progress=False).t_quantile.values


JOBS = {
    "`study`, closed form": functools.partial(run_study, "closed_form"),
    "`study`, `gls`": functools.partial(run_study, "gls"),
    "`simulate`, t-test": run_simulation,
}


def main(pattern=""):
    print_header("job", "points", "runs a point", "grid, ms", "one point, ms", "ratio")
    for name in filter(re.compile(pattern).search, JOBS):
        for level_count, runs in GRIDS:
            job, levels = JOBS[name], np.linspace(1, 4, level_count)
            np.testing.assert_allclose(job(levels, runs)[-1, -1], job([4], runs)[0, 0], rtol=1e-6)
            calls = (
                functools.partial(job, levels, runs),
                functools.partial(job, [2], level_count**2 * runs),
            )
            grid_ms, point_ms = 1e3 * time_interleaved(*calls, repeats=5)
            ratio = f"{grid_ms / point_ms:.2f}"
            print_row(name, f"{level_count**2:,}", f"{runs:,}", grid_ms, point_ms, ratio)


if __name__ == "__main__":
    main(*sys.argv[1:])
