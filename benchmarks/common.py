"""Timing, instances and printing for all benchmarks."""

import contextlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import jax
import numpy as np

import nljax as nl
from nljax._backend.device import count_cores

# Warm timings measure optimized code, which small jobs otherwise reach only after many calls.
os.environ.setdefault("NLJAX_OPTIMIZE", "1")
# Without the disk cache, a first call compiles, and patched code is traced again.
os.environ.setdefault("NLJAX_CACHE", "0")
COLD_START_ENV = os.environ | {"NLJAX_OPTIMIZE": "0", "NLJAX_CACHE": "0"}
"""The environment of a new process with the default optimization level and no disk cache."""

SHAPES = {"2x2": None, "5x6": [6] * 5, "20x10": [10] * 20, "uneven": [2, 17, 3, 8, 5, 2]}
LARGE_SHAPES = {"500+100x2": [500] + [2] * 100, "100x100": [100] * 100}


def build_instance(shape, seed=1):
    sizes = (SHAPES | LARGE_SHAPES)[shape]
    return nl.examples.random_instance(sizes, seed=seed) if sizes else nl.examples.two_by_two()


def build_synthetic_log(sizes, periods, attacks, seed=0):
    """Return a random attacker, its coverages, sampled counts, and both of those as a table."""
    model, coverage = nl.examples.random_instance(sizes, coverages=periods, seed=seed)
    counts = np.random.default_rng(seed).multinomial(attacks, model.probs(coverage))
    return model, np.array(coverage), counts, build_table(counts, coverage, model.nests.of_target)


def build_table(counts, coverage, nests):
    """Convert (period, target) arrays to the long table that `nl.fit` reads."""
    import pandas as pd

    period, target = np.indices(counts.shape).reshape(2, -1)
    columns = {"period": period, "target": target, "nest": nests[target]}
    return pd.DataFrame(columns | {"coverage": np.ravel(coverage), "attacks": counts.ravel()})


def to_reference_arguments(model, coverage):
    """Return the leading arguments of the functions in `numpy_reference` and `gls_reference`."""
    return tuple(map(np.array, (coverage, model.w, model.c, model.gamma, model.nests.index)))


@contextlib.contextmanager
def open_process_pool():
    """One process per core, each with one BLAS thread, so that no core is oversubscribed."""
    spawn = multiprocessing.get_context("spawn")
    with (
        mock.patch.dict(os.environ, OMP_NUM_THREADS="1"),
        ProcessPoolExecutor(count_cores(), spawn) as pool,
    ):
        yield pool


def run_reference_study(pool, run_study, arrays, samples, runs, known_gamma):
    """Return a reference study's mean squared errors, with `runs` divided among the processes."""
    core_count = count_cores()
    arguments = *arrays, samples, runs // core_count, known_gamma
    futures = [pool.submit(run_study, seed, *arguments) for seed in range(core_count)]
    return np.mean([future.result() for future in futures], axis=0)


def time_call(function, *args, repeats=3, **kwargs):
    """Return the median wall time of `repeats` calls, and the last result."""
    seconds = []
    for _ in range(repeats):
        start_time = time.perf_counter()
        result = jax.block_until_ready(function(*args, **kwargs))
        seconds.append(time.perf_counter() - start_time)
    return statistics.median(seconds), result


def time_interleaved(*calls, repeats=7):
    """Return each call's median wall time. Calls are interleaved, so load affects all equally."""
    seconds = [[time_call(call, repeats=1)[0] for call in calls] for _ in range(repeats)]
    return np.median(seconds, axis=0)


def time_first_call(setup, call):
    """Return the seconds for the expression `call` in a new process, with no compilation cache."""
    program = (
        f"import time, jax, nljax as nl; from benchmarks.common import *; {setup}\n"
        f"start = time.perf_counter(); jax.block_until_ready({call})\n"
        "print(time.perf_counter() - start)"
    )
    return float(
        subprocess.check_output([sys.executable, "-c", program], text=True, env=COLD_START_ENV)
    )


def print_header(*header):
    device = jax.devices()[0].device_kind
    print(f"\n{device}, {count_cores()} cores, JAX {jax.__version__}, NumPy {np.__version__}\n")
    print_row(*header)
    print_row(*["---"] * len(header))


def print_row(*cells):
    texts = (f"{cell:,.1f}" if isinstance(cell, float) else str(cell) for cell in cells)
    print(f"| {' | '.join(texts)} |", flush=True)
