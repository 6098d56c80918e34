"""`nl.simulate` against `nl.study`, NumPy and JAX. Run with `python -m benchmarks.simulate`."""

import functools
import json
from pathlib import Path

import jax
import numpy as np

import nljax as nl
from benchmarks.common import (
    SHAPES,
    build_instance,
    open_process_pool,
    print_header,
    print_row,
    time_call,
    time_interleaved,
)
from nljax._backend.device import count_cores

CORE_COUNT = count_cores()


def compare_with_study(shape):
    """The closed-form study, written as a trial."""
    model, coverage = build_instance(shape)
    truth, runs = model.normalized(), 2 * 10**7 * CORE_COUNT // coverage.size

    def run_trial(key, samples):
        fit = nl.closed_form(nl.sample(key, model, coverage, samples), coverage, model.nests)
        errors = jax.tree.map(
            lambda estimate, true: ((estimate - true) ** 2).mean(), fit.model, truth
        )
        return {"w": errors.w, "c": errors.c, "gamma": errors.gamma}

    run_study = functools.partial(nl.study, model, coverage, 10**9, runs=runs, progress=False)
    run_simulation = functools.partial(
        nl.simulate, run_trial, {"samples": 10**9}, runs=runs, progress=False
    )
    np.testing.assert_allclose(run_simulation().w, run_study().mse[0, :, 0], rtol=0.02)
    seconds, trial_seconds = time_interleaved(run_study, run_simulation)
    print_row(
        shape, 1e9 * seconds / runs, 1e9 * trial_seconds / runs, f"{trial_seconds / seconds:.2f}"
    )


def compute_t_statistic(sample):
    return sample.mean(-1) / sample.std(-1, ddof=1) * sample.shape[-1] ** 0.5


def run_t_test(key, size):
    t = compute_t_statistic(0.5 + jax.random.normal(key, size))
    return {"t": t, "rejects": abs(t) > 1.96}


def summarize_statistics(t):
    return (abs(t) > 1.96).mean(), t.mean(), t.std(), np.quantile(t, [0.05, 0.25, 0.5, 0.75, 0.95])


def simulate_numpy(seed, size, runs):
    """In chunks that stay in the cache."""
    rng, chunk = np.random.default_rng(seed), 2**16 // size
    draws = (0.5 + rng.standard_normal((chunk, size)) for _ in range(runs // chunk))
    return np.concatenate(list(map(compute_t_statistic, draws)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def simulate_jax(size, runs):
    return jax.vmap(lambda key: run_t_test(key, size)["t"])(
        jax.random.split(jax.random.key(0), runs)
    )


def compare_with_baselines(pool, size):
    runs = 2 * 10**7 * CORE_COUNT // size
    run_numpy_worker = functools.partial(simulate_numpy, size=size, runs=runs // CORE_COUNT)
    calls = [
        lambda: [nl.simulate(run_t_test, {"size": size}, runs=runs, progress=False).rejects.item()],
        lambda: summarize_statistics(simulate_numpy(0, size, runs)),
        lambda: summarize_statistics(
            np.concatenate(list(pool.map(run_numpy_worker, range(CORE_COUNT))))
        ),
        lambda: summarize_statistics(np.asarray(simulate_jax(size, runs))),
    ]
    first_seconds, _ = time_call(calls[0], repeats=1)
    assert np.ptp([call()[0] for call in calls]) < 0.005
    seconds, *baselines = time_interleaved(*calls, repeats=3)
    print_row(
        size, first_seconds, 1e9 * seconds / runs, *(baseline / seconds for baseline in baselines)
    )


def time_learning_notebook():
    """Time the notebook's trial with its pooling defender."""
    notebook = json.loads((Path(__file__).parents[1] / "notebooks/learning.ipynb").read_text())
    code, namespace = [c for c in notebook["cells"] if c["cell_type"] == "code"], {}
    for cell in code[:3]:
        exec("".join(cell["source"]), namespace)
    grid = {"defender": {"pooling": namespace["pooling"]}}
    run_games = functools.partial(nl.simulate, namespace["trial"], grid, progress=False)
    first_seconds, _ = time_call(run_games, runs=1, repeats=1)
    seconds, result = time_call(run_games, runs=1000, seed=1, repeats=1)
    print_row(first_seconds, seconds, f"{result.lost.item():.2f} ± {result.lost_stderr.item():.2f}")


def main():
    print_header("nests", "study, ns a run", "as a trial, ns a run", "ratio")
    for shape in SHAPES:
        compare_with_study(shape)
    print_header(
        "draws", "first call, s", "ns a run", "× NumPy", "× NumPy, all cores", "× plain JAX"
    )
    with open_process_pool() as pool:
        for size in (5, 30, 300):
            compare_with_baselines(pool, size)
    print_header("first call, s", "1,000 games, s", "score lost")
    time_learning_notebook()


if __name__ == "__main__":
    main()
