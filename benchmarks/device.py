"""The main jobs on the device that JAX finds. Run with `python -m benchmarks.device [DIR]`."""

import datetime
import functools
import itertools
import json
import platform
import re
import sys
from pathlib import Path

import jax
import numpy as np

import nljax as nl
from benchmarks.common import (
    build_instance,
    print_header,
    print_row,
    time_call,
    to_reference_arguments,
)
from benchmarks.defend import sample_game
from benchmarks.study import require_same_median, run_plain_jax
from nljax._backend.device import count_cores, get_free_bytes, is_cpu
from nljax.plot import style
from nljax.storage import write_atomically
from tests.references import numpy_reference

SAMPLES = 10**9
GRIDS = (8, None), (64, None), (32, 1000), (64, 10), (256, 10)
"""Levels of each γ, and runs at each point. None divides a long study's runs among the points."""

BYTES_PER_SCALE = 1.4e9
"""Two million runs' counts, estimates and checks take 0.7 GB, and as much again is left free."""

TARGET_COUNT, LAYERS = 1000, (1, 2, 4, 8, 16)
LEARNERS = (nl.dynamic.Optimistic(), 100), (nl.dynamic.Bayesian(), 30), (nl.dynamic.Sarsa(), 5000)
"""Each learner, with the maximum mean regret that passes the check."""


def describe_hardware():
    cpu_info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else []
    return {
        "device": jax.devices()[0].device_kind,
        "devices": jax.local_device_count(),
        "processor": names[0] if names else platform.processor(),
        "cores": count_cores(),
        "python": platform.python_version(),
        "jax": jax.__version__,
        "date": datetime.date.today().isoformat(),
    }


def measure_job(job, unit, count, call):
    """Return a timing record for `call`, and its result."""
    first_seconds = time_call(call, repeats=1)[0]
    seconds, result = time_call(call)
    print_row(job, f"{count:,} {unit}", first_seconds, f"{seconds:.3f}", f"{count / seconds:.3g}")
    record = {
        "job": job,
        "unit": unit,
        "count": count,
        "first_seconds": first_seconds,
        "seconds": seconds,
    }
    return record | {"per_second": count / seconds}, result


def measure_estimators(shape, runs):
    """Check each MSE against the Cramér–Rao bound, or for `closed_form` against NumPy's MSE."""
    model, coverage = build_instance(shape)
    arrays, runs = to_reference_arguments(model, coverage), max(runs * 12 // coverage.size, 1000)
    sample_counts = functools.partial(nl.sample, jax.random.key(0), model, coverage, SAMPLES, runs)
    record, counts = measure_job(f"sample, {shape}", "runs", runs, sample_counts)
    np.testing.assert_allclose(
        counts.mean(0) / SAMPLES, numpy_reference.compute_probs(*arrays), rtol=1e-3
    )
    yield record
    bound = numpy_reference.compute_cramer_rao(*arrays, samples=SAMPLES)[0].mean()
    reference_mse = numpy_reference.run_study(0, *arrays, SAMPLES, 5000)[0]
    for estimator, expected, divisor in (
        (nl.closed_form, reference_mse, 1),
        (nl.gls, bound, 1),
        (nl.mle, bound, 30),
    ):
        subset = counts[: max(runs // divisor, 1000)]
        call = functools.partial(estimator, subset, coverage, model.nests)
        record, fit = measure_job(f"{estimator.__name__}, {shape}", "runs", len(subset), call)
        assert fit.ok.all()
        np.testing.assert_allclose(((fit.model.w - model.w) ** 2).mean(), expected, rtol=0.25)
        yield record


def measure_studies(runs):
    model, coverage = build_instance("2x2")
    study = functools.partial(nl.study, model, coverage, progress=False)
    for samples in (10**4, SAMPLES):
        call = functools.partial(study, samples, runs=10 * runs)
        record, result = measure_job(f"study, 2x2, {samples:.0e} attacks", "runs", 10 * runs, call)
        call = functools.partial(run_plain_jax, model, coverage, float(samples), runs // 10, False)
        baseline, errors = measure_job(
            f"plain JAX, 2x2, {samples:.0e} attacks", "runs", runs // 10, call
        )
        require_same_median(result, errors)
        yield record | {"times_plain_jax": record["per_second"] / baseline["per_second"]}
        yield baseline
    for level_count, point_runs in GRIDS:
        grid = dict.fromkeys([0, 1], np.linspace(1, 8, level_count))
        point_runs = point_runs or 10 * runs // level_count**2 + 1
        call = functools.partial(study, SAMPLES, runs=point_runs, gamma_grid=grid)
        job = f"γ sweep, {level_count}×{level_count} of {point_runs:,} runs"
        record, result = measure_job(job, "runs", point_runs * level_count**2, call)
        assert not result.failed.any()
        yield record


def measure_defend(plans):
    game = sample_game(2027, TARGET_COUNT, mixed=False)
    record, plan = measure_job(
        f"defend, {TARGET_COUNT:,} targets", "plans", 1, lambda: nl.defend(*game)
    )
    assert 0 <= plan.upper_bound - plan.value < 3e-3 * (game[1].max() - game[2].min())
    yield record
    *game, budget = sample_game(2027, 20, mixed=False)
    call = functools.partial(nl.defend, *game, np.linspace(0, budget, plans), certify=False)
    record, batch = measure_job("defend, 20 targets, uncertified", "plans", plans, call)
    assert (np.diff(batch.value) > -1e-6).all()
    yield record


def measure_learners(games):
    for learner, max_regret in LEARNERS:
        call = functools.partial(nl.tournament, {"": learner}, games=games, layers=LAYERS)
        record, result = measure_job(type(learner).__name__, "games", games, call)
        assert result.ok.all()
        assert result.regret[..., -1].mean() < max_regret
        yield record


def plot_report(report):
    records, hardware = report["results"], report["hardware"]
    figure, (ax,) = style.get_axes(None, 1)
    figure.set_size_inches(7.5, 1.4 + 0.27 * len(records))
    for index, unit in enumerate(dict.fromkeys(record["unit"] for record in records)):
        group = [record for record in records if record["unit"] == unit]
        rates = [record["per_second"] for record in group]
        jobs = [record["job"] for record in group]
        ax.plot(
            rates, jobs, linestyle="", label=f"{unit} per second", **style.get_series_style(index)
        )
    ax.set(xscale="log", xlabel="warm throughput", ylim=(len(records), -1))
    ax.grid(color=style.GRID_COLOR)
    ax.legend(loc="lower right")
    device = f"{hardware['devices']} × {hardware['device']} with " * (hardware["device"] != "cpu")
    figure.suptitle(
        f"{device}{hardware['cores']} cores of {hardware['processor']}; JAX {hardware['jax']}"
    )
    return figure


def main(output_directory="results", scale=None, shapes=("2x2", "20x10")):
    """A GPU gets up to 32 times the work, so that launch overhead does not dominate."""
    scale = scale or min(1 if is_cpu() else 32, get_free_bytes()[0] / BYTES_PER_SCALE)
    runs, games = int(2e6 * scale), max(int(32 * scale), 2)
    print_header("job", "size", "first call, s", "warm, s", "per second")
    jobs = (
        *(measure_estimators(shape, runs) for shape in shapes),
        measure_studies(runs),
        measure_defend(8 * games),
        measure_learners(games),
    )
    report = {"hardware": describe_hardware(), "results": []}
    Path(output_directory).mkdir(parents=True, exist_ok=True)
    for record in itertools.chain(*jobs):  # A later job may fail, or exceed a time limit.
        report["results"].append(record)
        write_atomically(
            Path(output_directory, "device.json"), json.dumps(report, indent=1).encode()
        )
    plot_report(report).savefig(Path(output_directory, "device.png"))
    print(f"\nWrote device.json and device.png to {output_directory}.")


if __name__ == "__main__":
    main(*sys.argv[1:2])
