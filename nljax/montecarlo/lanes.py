"""Assign (point, run) pairs to the lanes of a compiled block.

A block computes P points in chunks of W lanes. With L = W // P lanes for each point, lane i of
chunk c computes

    point i mod P,     run c·L + i // P.

A lane keeps its point in every chunk, so what depends on the point alone is computed once, before
the loop over chunks.
"""

from typing import NamedTuple

import numpy as np

from nljax._backend.device import (
    choose_chunk_width,
    choose_gpu_width,
    floor_power_of_two,
    get_cache_size,
    is_cpu,
)
from nljax.montecarlo.trial import BlockSizes, Program

_MIN_CPU_POINTS = 32
"""Smaller grids lose at most 30 ms to a call per point, and share the program of a single point."""

_MAX_IDLE_WORK = 2**32
"""As `Analysis.work` counts it. Idle lanes that waste more take about as long as compiling."""

_MAX_REPEATED_CACHES = 8
"""Loading this many caches' worth of per-lane values costs about as much as a call per point."""

_CALLS_PER_BLOCK = 16
"""A block's chunks take at least this many times as long as the call that starts them."""

_MAX_GPU_BLOCK = 2**24
"""The (point, run) pairs whose sort keys a GPU holds at once: 134 MB for each scalar measure."""


class Workload(NamedTuple):
    """The points of one kind in a job."""

    point_count: int
    run_count: int
    is_varying: tuple[bool, ...]
    """For each data leaf, whether it differs between the points."""
    varying_size: int
    """The entries of those leaves at one point."""


class BlockPlan(NamedTuple):
    sizes: BlockSizes
    point_count: int = 1
    """P. If it is above 1, one block holds all the runs of its points."""
    is_varying: tuple[bool, ...] = ()

    @property
    def runs_per_block(self) -> int:
        return self.sizes.chunk_count * (self.sizes.width // self.point_count)


def plan_blocks(program: Program, workload: Workload) -> BlockPlan:
    """The plan for the current device. It does not depend on the workers, so neither do results."""
    sizes, (point_count, run_count, is_varying, varying_size) = program.choose_sizes(), workload
    repeated_size = run_count * (varying_size + program.analysis.max_size)
    idle_work = point_count * (sizes.width - run_count) * program.analysis.work
    if (
        point_count < (_MIN_CPU_POINTS if is_cpu() and idle_work <= _MAX_IDLE_WORK else 2)
        or 2 * run_count > sizes.run_count
        or repeated_size > _MAX_REPEATED_CACHES * get_cache_size()
        or program.analysis.is_opaque  # A callback may assume that a factor is not batched.
    ):
        return BlockPlan(sizes)
    max_sizes = sizes._replace(width=min(sizes.width, choose_chunk_width(max(varying_size, 1))))
    plan = (_plan_cpu_blocks if is_cpu() else _plan_gpu_blocks)(max_sizes, point_count, run_count)
    return plan._replace(is_varying=is_varying) if plan.point_count > 1 else BlockPlan(sizes)


def _plan_cpu_blocks(sizes: BlockSizes, point_count: int, run_count: int) -> BlockPlan:
    """Choose the P that minimizes time. P is a run-time argument, so no new grid compiles."""
    candidates = sizes.width // np.arange(1, sizes.width + 1)
    chunk_counts = np.ceil(run_count / (sizes.width // candidates))
    block_counts = np.ceil(point_count / candidates)
    costs = block_counts * (chunk_counts + sizes.chunk_count / _CALLS_PER_BLOCK)
    costs[(chunk_counts > sizes.chunk_count) & (candidates > 1)] = np.inf
    return BlockPlan(sizes, int(candidates[costs.argmin()]))


def _plan_gpu_blocks(sizes: BlockSizes, point_count: int, run_count: int) -> BlockPlan:
    """P and the runs are compiled in, so both are rounded up to powers of two."""
    padded_runs = ceil_power_of_two(run_count)
    max_points = min(sizes.width, min(sizes.run_count, _MAX_GPU_BLOCK) // padded_runs)
    padded_points = min(ceil_power_of_two(point_count), floor_power_of_two(max_points))
    pair_count = padded_points * padded_runs
    width = max(min(pair_count, sizes.width), choose_gpu_width(1, sizes.width))
    return BlockPlan(BlockSizes(width, max(pair_count // width, 1)), padded_points)


def ceil_power_of_two(count: int) -> int:
    return floor_power_of_two(2 * count - 1)
