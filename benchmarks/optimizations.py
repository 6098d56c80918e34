"""What each optimization gains alone. Run with `python -m benchmarks.optimizations [PATTERN]`.

Each job is timed in a new process as it is, and in another without the optimization. Both must give
the same answer.
"""

import dataclasses
import functools
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

import nljax as nl
from benchmarks.common import (
    build_instance,
    build_synthetic_log,
    print_header,
    print_row,
    time_interleaved,
)
from benchmarks.grids import run_study
from nljax._backend import (
    batching,
    control_flow,
    device,
    interpreter,
    linalg,
    rules,
    special,
    threefry,
    tiers,
)
from nljax.montecarlo import lanes

KEY = jax.random.key(0)


def build_study_job(shape, estimator, samples, counts):
    model, coverage = build_instance(shape)
    options = {"runs": counts // coverage.size, "estimators": [estimator], "progress": False}
    return lambda: nl.study(model, coverage, samples, **options).error_quantile.sel(level=0.5)


def build_closed_form_job(jit=False):
    model, coverage = build_instance("2x2")
    counts = nl.sample(KEY, model, coverage, 10**9, runs=10**6)

    def estimate(counts):
        return nl.closed_form(counts, coverage, model.nests).model.w

    return functools.partial(jax.jit(estimate) if jit else estimate, counts)


def build_sampling_job():
    return functools.partial(nl.sample, KEY, *build_instance("2x2"), 10**9, runs=10**6)


def build_vmap_job():
    model, coverage = build_instance("2x2")
    counts = nl.sample(KEY, model, coverage, 10**9, runs=10**5)
    estimate = jax.jit(jax.vmap(lambda table: nl.gls(table, coverage, model.nests).model.w))
    return functools.partial(estimate, counts)


def build_table_job(**options):
    *_, frame = build_synthetic_log([4, 3, 3], periods=50_000, attacks=20)
    return lambda: nl.fit(frame, method="mle", **options).log_likelihood


def build_normal_job():
    def trial(key):
        return {"square": (jax.random.normal(key, 5) ** 2).mean()}

    return lambda: nl.simulate(trial, runs=4 * 10**6, progress=False).square


JOBS = {
    "a trial of 5 normal draws": build_normal_job,
    "closed-form study, 5×6": functools.partial(
        build_study_job, "5x6", "closed_form", 10**9, 2 * 10**7
    ),
    "`gls` study, 2×2": functools.partial(build_study_job, "2x2", "gls", 10**9, 3 * 10**6),
    "`gls` study, 5×6": functools.partial(build_study_job, "5x6", "gls", 10**9, 10**7),
    "`gls` study, 20×10": functools.partial(build_study_job, "20x10", "gls", 10**9, 10**7),
    "γ grid, 64×64": lambda: functools.partial(run_study, "closed_form", np.linspace(1, 4, 64), 64),
    "`mle` study, 2×2, 10³ attacks": functools.partial(build_study_job, "2x2", "mle", 10**3, 10**5),
    "10⁶ runs of `sample`": build_sampling_job,
    "10⁶ closed forms": build_closed_form_job,
    "10⁶ closed forms under `jit`": functools.partial(build_closed_form_job, jit=True),
    "`vmap` of `gls`": build_vmap_job,
    "`fit`, 50,000 periods": functools.partial(build_table_job, shared=["coverage"]),
}


def patch_everywhere(module, name, unoptimized):
    """In every module of nljax that has imported it."""
    optimization = getattr(module, name)
    for importer in [m for key, m in sys.modules.items() if key.startswith("nljax")]:
        if vars(importer).get(name) is optimization:
            setattr(importer, name, unoptimized)


def vmap_with_jax(function, arguments, by_run, runs):
    first = [
        jnp.moveaxis(x, -1, 0) if is_batched else x
        for x, is_batched in zip(arguments, by_run, strict=True)
    ]
    axes = tuple(0 if is_batched else None for is_batched in by_run)
    return jax.vmap(function, axes, out_axes=-1, axis_size=runs)(*first)


def run_in_one_chunk(job, arrays):
    return batching._run_chunks(dataclasses.replace(job, width=job.count_runs(arrays)), arrays)


def remove_rules(prefix):
    for name in [name for name in rules.RULES if name.startswith(prefix)]:
        del rules.RULES[name]


def reduce_natively(operation, terms):
    return getattr(jnp, operation)(terms, axis=0)


def invert_with_jax(matrix, scale):
    return jnp.linalg.inv(matrix), jnp.array(False)


def clear_options():
    tiers.SINGLE_THREAD_OPTIONS.clear()


def make_patch(module, name, unoptimized):
    return functools.partial(patch_everywhere, module, name, unoptimized)


OPTIMIZATIONS = {
    "runs on the last axis": (
        "`gls` study, 2×2",
        make_patch(interpreter, "vmap_trailing", vmap_with_jax),
    ),
    "periods on the last axis": (
        "`fit`, 50,000 periods",
        make_patch(interpreter, "vmap_leading", lambda function, batch: jax.vmap(function)(batch)),
    ),
    "a caller's `vmap` joins the batch": (
        "`vmap` of `gls`",
        make_patch(batching, "_run_composable", batching._run_chunks),
    ),
    "chunks of runs": (
        "10⁶ closed forms under `jit`",
        make_patch(batching, "_run_composable", run_in_one_chunk),
    ),
    "blocks of periods": (
        "`fit`, 50,000 periods",
        make_patch(device, "get_cache_size", lambda: 2**40),
    ),
    "a thread for each core": ("10⁶ closed forms", make_patch(device, "count_cores", lambda: 1)),
    "aligned results": ("10⁶ runs of `sample`", make_patch(device, "allocate_aligned", np.empty)),
    "stepping only the busy runs": (
        "`mle` study, 2×2, 10³ attacks",
        make_patch(control_flow, "_COMPACTION_FACTOR", 1),
    ),
    "compiler options": ("closed-form study, 5×6", clear_options),
    "own normal quantile": (
        "closed-form study, 5×6",
        make_patch(special, "normal_quantile", jax.scipy.special.ndtri),
    ),
    "Threefry written out": (
        "a trial of 5 normal draws",
        make_patch(threefry, "expand_equation", lambda _: None),
    ),
    "own normal draws": ("a trial of 5 normal draws", functools.partial(remove_rules, "erf_inv")),
    "long sums by scatter": (
        "`gls` study, 20×10",
        make_patch(rules, "_scatter_rows", reduce_natively),
    ),
    "short sums unrolled": ("`gls` study, 2×2", make_patch(rules, "_MAX_UNROLLED_TERMS", 0)),
    "reused values stored": (
        "`gls` study, 2×2",
        make_patch(device, "materialize_on_cpu", lambda x: x),
    ),
    "several points in a block": ("γ grid, 64×64", make_patch(lanes, "_MAX_REPEATED_CACHES", 0)),
    "small products as sums": ("`gls` study, 5×6", functools.partial(remove_rules, "dot_")),
    "inverses by sweeps": (
        "`gls` study, 2×2",
        make_patch(linalg, "invert_by_sweeps", invert_with_jax),
    ),
}


_job = None


def prepare_job(job, optimization=None):
    """In a process of its own, which keeps the job."""
    global _job
    nl.study, nl.simulate, nl.fit  # noqa: B018 (Their modules must be there to be patched.)
    if optimization:
        OPTIMIZATIONS[optimization][1]()
    _job = JOBS[job]()
    return np.asarray(_job())


def run_again():
    jax.block_until_ready(_job())


def compare_timings(job, optimization):
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn) as optimized, ProcessPoolExecutor(1, spawn) as unoptimized:
        actual, expected = (
            optimized.submit(prepare_job, job),
            unoptimized.submit(prepare_job, job, optimization),
        )
        np.testing.assert_allclose(
            actual.result(), expected.result(), rtol=0.04
        )  # Medians are binned.
        calls = (
            lambda pool=pool: pool.submit(run_again).result() for pool in (optimized, unoptimized)
        )
        return time_interleaved(*calls, repeats=7)


def main(pattern=""):
    print_header("optimization", "job", "ms", "ms without", "×")
    for optimization, (job, _) in OPTIMIZATIONS.items():
        if re.search(pattern, optimization):
            optimized, unoptimized = compare_timings(job, optimization)
            print_row(
                optimization,
                job,
                1e3 * optimized,
                1e3 * unoptimized,
                f"{unoptimized / optimized:.2f}",
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
