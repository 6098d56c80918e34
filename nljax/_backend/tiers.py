"""Choose between unoptimized and optimized code, from one call's arguments alone.

On a CPU, XLA takes about twice as long to compile with optimization, and code without it runs up to
ten times slower. The two round differently, so no earlier call may affect the choice.
"""

import math
import os
from collections.abc import Mapping
from typing import Any

from nljax._backend.device import is_cpu

SINGLE_THREAD_OPTIONS = {
    "xla_cpu_prefer_vector_width": 512,
    # A chunk's operations are too small to split among cores: that only adds waits.
    "xla_disable_hlo_passes": "cpu-parallel-task-assigner",
}
"""For outermost `jit`s only; JAX rejects options on an inner one."""

UNOPTIMIZED_OPTIONS = SINGLE_THREAD_OPTIONS | {"xla_backend_optimization_level": 0}

_MAX_UNOPTIMIZED_WORK = 2**24
"""Unoptimized code takes about 100 ns for each unit, so this is between one and two seconds."""

_MAX_RUN_SIZE, _MAX_BATCH_SIZE = 2**10, 2**18
"""In array entries. Estimates of work are unreliable beyond these, which admit 20,000 runs of the
paper's size."""


def estimate_work(run_size: int, run_work: int | float, run_count: int = 1) -> int | float:
    """`run_size` counts one run's input entries, and `run_work` the entries that it processes."""
    is_reliable = run_size <= _MAX_RUN_SIZE and run_count * run_size <= _MAX_BATCH_SIZE
    return run_count * run_work if is_reliable else math.inf


def skips_optimization(work: int | float) -> bool:
    return work <= _MAX_UNOPTIMIZED_WORK and os.environ.get("NLJAX_OPTIMIZE", "0") == "0"


def get_options(unoptimized: bool, optimized_options: Mapping[str, Any]) -> Mapping[str, Any]:
    return UNOPTIMIZED_OPTIONS if unoptimized and is_cpu() else optimized_options
