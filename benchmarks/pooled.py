"""`nl.pooled` against NumPy and against NUTS. Run with `python -m benchmarks.pooled [CSV ...]`.

Each CSV is timed through `nljax fit`. Write `bogota.csv=711` to give a file's full coverage.
"""

import functools
import resource
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import nljax as nl
from benchmarks.common import (
    COLD_START_ENV,
    build_table,
    open_process_pool,
    print_header,
    print_row,
    time_call,
)
from nljax._backend.device import count_cores
from tests.references import drift_reference, log_worlds
from tests.references import pooled_reference as reference

RUNS, REFERENCE_RUNS = 512, 64
NUTS_LOGS, NUTS_DRAWS = 6, 2000


def compare_with_numpy(pool):
    print_header(
        "attacks", "first call, s", "ms a fit", "NumPy, ms", "×", "gap in log D, deviations"
    )
    for attacks in (150, 1500):
        rng = np.random.default_rng(attacks)
        truth, coverage, counts, _ = reference.sample_scarce_log(rng, attacks)
        probs = reference.compute_probs(**truth, x=coverage)
        logs = rng.multinomial(counts.sum(1), probs, (RUNS, len(coverage)))
        first_seconds, _ = time_call(nl.pooled, logs, coverage, truth["nests"], repeats=1)
        seconds, fit = time_call(nl.pooled, logs, coverage, truth["nests"])
        numpy_seconds, expected = time_call(
            _fit_references, pool, logs[:REFERENCE_RUNS], coverage, truth["nests"]
        )
        subset = fit[:REFERENCE_RUNS]
        # The priors on γ differ, which moves w more than the fitted probabilities.
        deviations = subset.draws(jax.random.key(0), 64).log_probs(coverage).std(0)
        gap = np.mean(abs(subset.model.log_probs(coverage) - expected) / deviations)
        assert fit.ok.all()
        assert gap < 0.3, "The estimates differ by more than their priors explain"
        fit_ms, numpy_ms = 1e3 * seconds / RUNS, 1e3 * numpy_seconds / REFERENCE_RUNS
        print_row(attacks, first_seconds, fit_ms, numpy_ms, numpy_ms / fit_ms, f"{gap:.2f}")


def _fit_references(pool, logs, coverage, nests):
    fit_log = functools.partial(_fit_log_probs, coverage=coverage, nests=nests)
    return np.array(list(pool.map(fit_log, logs)))


def _fit_log_probs(counts, coverage, nests):
    fit = reference.Pooled(counts, coverage, nests).fit()
    return np.log(reference.compute_probs(*fit.attacker(fit.mode), nests, coverage))


def compare_drift_fits(pool):
    """Both sides fit 64 logs. The prototype has a process on each core, and nljax a thread."""
    print_header("ms a fit with drift", "NumPy, ms", "×", "gap in log D, deviations")
    kinds = ["control", "reactive", "seasons", "prevent_only"] * 16
    worlds = [log_worlds.make_world(kind, seed, 1500) for seed, kind in enumerate(kinds)]
    arrays = [(world.counts, world.coverage, world.nests) for world in worlds]
    tables = [build_table(*log) for log in arrays]
    nl.fit(tables[0])
    with ThreadPoolExecutor(count_cores()) as threads:
        seconds, fits = time_call(lambda: list(threads.map(nl.fit, tables)))
    numpy_seconds, expected = time_call(lambda: list(pool.map(_fit_prototype, arrays)))
    gaps = []
    for fit, world, forecast in zip(fits, worlds, expected, strict=True):
        draws = fit.plausible({}).log_probs(world.coverage.mean(0))
        gaps.append(abs(draws.mean(0) - forecast) / draws.std(0))
    assert np.mean(gaps) < 0.3, "The forecasts differ by more than their priors explain"
    times = (1e3 * total / len(worlds) for total in (seconds, numpy_seconds))
    print_row(*times, numpy_seconds / seconds, f"{np.mean(gaps):.2f}")


def _fit_prototype(log):
    """The forecast of log D at the mean coverage, from as many draws as `nl.fit` takes."""
    _, coverage, nests = log
    model = drift_reference.DriftModel(*log).fit_posterior()
    w, c, gamma, _ = model.sample_draws(np.random.default_rng(0), 1024)
    scaled = gamma[:, nests] * (w * coverage.mean(0) + c)
    return np.log(drift_reference.compute_choice(scaled, gamma, nests).shares).mean(0)


@jax.jit
def sample_nuts(key, counts, coverage, nests):
    """Draws from the same hierarchy, with its scales sampled too and no approximation."""
    mean_coverage = counts.sum(1) @ coverage / counts.sum()

    def build_attacker(params):
        gamma = jnp.exp(jnp.maximum(0.4 + 0.55 * params["mean_eta"] + 0.3 * params["eta"], 0))
        mean_slope = -2 + 3 * params["slope"]
        z_scale = jnp.maximum(1.5, 0.4 * abs(mean_slope) * gamma.mean())
        z_spread, alpha_spread = jnp.exp(params["spreads"]) * jnp.array([z_scale, 1.5])
        w = mean_slope + z_spread * params["z"] / nests.spread(gamma)
        level = nests.spread(params["k"]) + alpha_spread * params["alpha"] / nests.spread(gamma)
        centered_coverage = mean_coverage - mean_coverage.mean()
        c = level + 5 * params["b"] * centered_coverage - mean_slope * mean_coverage
        return nl.NestedLogit(w, c, gamma, nests)

    def compute_log_posterior(params):
        prior = sum(norm.logpdf(value).sum() for name, value in params.items() if name != "spreads")
        prior += (norm.logpdf(jnp.exp(params["spreads"])) + params["spreads"]).sum()
        return prior + nl.log_likelihood(build_attacker(params), counts, coverage)

    sizes = {"z": nests.targets, "alpha": nests.targets, "k": nests.count, "eta": nests.count}
    start = {name: jnp.zeros(size) for name, size in (sizes | {"spreads": 2}).items()}
    start |= {"slope": jnp.zeros(()), "mean_eta": jnp.zeros(()), "b": jnp.zeros(())}
    warmup_key, key = jax.random.split(key)
    adaptation = blackjax.window_adaptation(blackjax.nuts, compute_log_posterior)
    (state, settings), _ = adaptation.run(warmup_key, start, 500)
    kernel = blackjax.nuts(compute_log_posterior, **settings)

    def step_chain(state, key):
        state, info = kernel.step(key, state)
        return state, (build_attacker(state.position), info.is_divergent)

    return jax.lax.scan(step_chain, state, jax.random.split(key, NUTS_DRAWS))[1]


def compare_with_nuts():
    """Gaps are in NUTS's posterior standard deviations, and averaged over logs and entries."""
    print_header("attacks", "of", "mean gap", "|gap|", "ratio of deviations", "divergent")
    for attacks in (150, 1500):
        rng, key, statistics = np.random.default_rng(0), jax.random.key(0), []
        for _ in range(NUTS_LOGS):
            truth, coverage, counts, _ = reference.sample_scarce_log(rng, attacks)
            nests = nl.Nests.of(truth["nests"])
            exact, divergent = sample_nuts(key, counts, coverage, nests)
            draws = nl.pooled(counts, coverage, nests).draws(key, NUTS_DRAWS)
            pairs = (draws.w, exact.w), (np.log(draws.gamma), np.log(exact.gamma))
            statistics.append([(*_compare_draws(*pair), divergent.mean()) for pair in pairs])
        for name, cells in zip(("w", "log γ"), np.mean(statistics, 0), strict=True):
            assert cells[1] < 0.5
            assert 0.7 < cells[2] < 1.4
            print_row(attacks, name, *(f"{cell:.2f}" for cell in cells[:3]), f"{cells[3]:.1%}")


def _compare_draws(draws, exact):
    gap = (draws.mean(0) - exact.mean(0)) / exact.std(0)
    return gap.mean(), abs(gap).mean(), (draws.std(0) / exact.std(0)).mean()


def report_commands(files):
    print_header("log", "nljax fit --out, nothing cached, s", "peak so far, GB")
    with tempfile.TemporaryDirectory() as directory:
        truth, coverage, counts, _ = reference.sample_scarce_log(
            np.random.default_rng(0), 50_000, 10**4, 100, 52
        )
        large_file = f"{directory}/10,000 targets.csv"
        build_table(counts, coverage, truth["nests"]).to_csv(large_file)
        for index, argument in enumerate([*files, large_file]):
            file, _, full_coverage = argument.partition("=")
            command = [sys.executable, "-c", "from nljax.cli import app; app()", "fit", file]
            command += ["--out", f"{directory}/{index}"]
            if full_coverage:
                command += ["--full-coverage", full_coverage]
            env = COLD_START_ENV | {"NLJAX_CACHE": f"{directory}/compiled{index}"}
            options = {"env": env, "check": True, "capture_output": True}
            seconds, _ = time_call(subprocess.run, command, repeats=1, **options)
            peak_gb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
            print_row(Path(file).name, seconds, peak_gb)


if __name__ == "__main__":
    report_commands(sys.argv[1:])
    with open_process_pool() as pool:
        compare_with_numpy(pool)
        compare_drift_fits(pool)
    compare_with_nuts()
