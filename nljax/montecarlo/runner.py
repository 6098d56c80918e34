"""Submit a job's runs as tasks, and merge their results in run order."""

import collections
import itertools
import math
import os
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from nljax import checks
from nljax.montecarlo.checkpoint import Checkpoint, open_checkpoint
from nljax.montecarlo.cluster import create_remote_pool
from nljax.montecarlo.job import Identity, Job
from nljax.montecarlo.levels import group_by_kind
from nljax.montecarlo.partial_summaries import PartialSummary, append_partial, merge_partials
from nljax.montecarlo.summary import Summary, compute_statistics, unflatten_statistics
from nljax.montecarlo.trial import get_data
from nljax.montecarlo.workers import (
    FinishedPoints,
    Pool,
    RunRange,
    Task,
    TaskResult,
    get_versions,
    open_local_pool,
)
from nljax.progress import show_progress

_MAX_RANGES_PER_TASK = 256

_RAMP_UP_FACTOR = 8
"""Tasks submitted per completed task while the queue ramps up."""

_MIN_BLOCK_SECONDS = 0.004
"""A floor on a block's measured time: runs that fail early underestimate the next point's."""

_SUMMARIES_PER_BATCH = 32
"""Enough to amortize NumPy's per-call overhead when statistics are computed."""

_POINTS_PER_BATCH = 4096
"""The same for statistics, which hold no histograms and so cost far less per point."""


class Options(NamedTuple):
    """Execution options, none of which changes the result."""

    checkpoint: str | os.PathLike[str] | None = None
    executor: Any = None
    workers: int | None = None
    progress: bool = True


class Results(NamedTuple):
    batches: Iterator[FinishedPoints]
    """Every point once, in no fixed order."""
    device: str
    nljax_version: str


@contextmanager
def start_job(
    job: Job, options: Options, get_identity: Callable[[], Identity] | None = None
) -> Generator[Results]:
    """Start the job. Its first blocks compile while the caller does other work."""
    workers = options.workers
    workers = None if workers is None else checks.check_count("workers", workers, maximum=2**14)
    with ExitStack() as stack:
        checkpoint = None
        if (path := options.checkpoint) is not None and get_identity:
            checkpoint = stack.enter_context(open_checkpoint(path, job, get_identity()))
        if checkpoint and checkpoint.outdated_reason:
            yield _load_outdated_results(job, checkpoint)
            return
        if options.executor is None:
            pool = stack.enter_context(open_local_pool(job, workers))
        else:
            pool = create_remote_pool(job, workers, options.executor)
        total = len(job.runs) * job.point_count
        add_progress = stack.enter_context(
            show_progress(f"{total:,} runs", total, options.progress)
        )

        completed = np.full(job.point_count, job.runs.start)
        if checkpoint:
            block_sizes = np.array([plan.sizes.run_count for plan in pool.hardware.plans])
            completed = checkpoint.get_completed_runs(block_sizes[job.kinds])
            add_progress(int(completed.sum()))
        queue = stack.enter_context(closing(Queue(job, completed, pool, checkpoint is not None)))
        results = queue.iterate_results()
        finished = _finish_points(job, completed, results, checkpoint, add_progress)
        yield Results(_batch_points(job, finished), pool.hardware.kind, get_versions()["nljax"])


class Queue:
    """Submits a few small tasks first, then more, sized to take `pool.task_seconds` each."""

    def __init__(
        self, job: Job, completed_runs: Int[np.ndarray, " P"], pool: Pool, is_checkpointed: bool
    ) -> None:
        self._job, self._pool, self._is_checkpointed = job, pool, is_checkpointed
        self._ranges = self._iterate_ranges(completed_runs)
        self._next_range = next(self._ranges, None)
        self._pending: collections.deque[tuple[Any, float]] = collections.deque()
        self._submit_tasks(max_pending=2 * _RAMP_UP_FACTOR, blocks_per_task=0)

    def iterate_results(self) -> Generator[TaskResult]:
        """In the order of the kinds, their points and their runs."""
        for completed in itertools.count(1):
            if not self._pending:
                return
            future, blocks = self._pending.popleft()
            yield (result := future.result())
            blocks_per_second = min(blocks / result.seconds, 1 / _MIN_BLOCK_SECONDS)
            blocks_per_task = self._pool.task_seconds * blocks_per_second
            self._submit_tasks(_RAMP_UP_FACTOR * (completed + 2), blocks_per_task)

    def close(self) -> None:
        for future, _ in self._pending:
            future.cancel()

    def _iterate_ranges(self, completed_runs: Int[np.ndarray, " P"]) -> Generator[RunRange]:
        """All the missing runs of each point, or of each group of points that shares a block."""
        job = self._job
        for kind, points in enumerate(group_by_kind(job.kinds)):
            plan = self._pool.hardware.plans[kind]
            unfinished = points[completed_runs[points] < job.runs.stop]
            for offset in range(0, len(unfinished), plan.point_count):
                group = unfinished[offset : offset + plan.point_count]
                if plan.point_count > 1:
                    runs, arguments = job.runs, job.get_arguments(group)
                else:
                    runs = range(completed_runs[group].item(), job.runs.stop)
                    arguments = job.get_arguments(group.item())
                yield RunRange(kind, group, runs, get_data(arguments), plan)

    def _submit_tasks(self, max_pending: int, blocks_per_task: int | float) -> None:
        while self._next_range and len(self._pending) < min(max_pending, self._pool.max_pending):
            task, blocks = self._take_task(blocks_per_task)
            self._pending.append((self._pool.submit(task), blocks))

    def _take_task(self, target_blocks: int | float) -> tuple[Task, float]:
        """A task of at least one block, and its size in blocks. A short block is a fraction."""
        ranges, blocks = [], 0.0
        while (current := self._next_range) and len(ranges) < _MAX_RANGES_PER_TASK:
            runs_per_block = current.plan.runs_per_block
            run_count = max(math.ceil(target_blocks - blocks), 1) * runs_per_block
            taken, remaining = current.runs[:run_count], current.runs[run_count:]
            ranges.append(current._replace(runs=taken))
            blocks += len(taken) / runs_per_block
            next_range = current._replace(runs=remaining) if remaining else next(self._ranges, None)
            self._next_range = next_range
            if blocks >= target_blocks:
                break
        return Task(ranges, self._job.keep, self._job.unoptimized, self._is_checkpointed), blocks


def _finish_points(
    job: Job,
    completed_runs: Int[np.ndarray, " points"],
    results: Iterator[TaskResult],
    checkpoint: Checkpoint | None,
    add_progress: Callable[[int], None],
) -> Generator[PartialSummary | FinishedPoints]:
    """Yield each point once it is complete, so that only one point's summaries are in memory."""
    for point in np.flatnonzero(completed_runs == job.runs.stop).tolist():
        assert checkpoint
        yield merge_partials(checkpoint.load_partials(point, job.runs.stop))
    partials: list[PartialSummary] = []
    for result in results:
        for partial in result.partials:
            if checkpoint and not partials:
                partials = checkpoint.load_partials(partial.point, partial.start)
            partials = append_partial(partials, partial)
            if checkpoint:
                checkpoint.update_partials(partials)
            add_progress(partial.run_count)
            if partial.stop == job.runs.stop:
                yield merge_partials(partials)
                partials = []
        for partial in result.grid_partials:
            assert checkpoint
            checkpoint.update_partials([partial])
        for grid in result.grids:
            add_progress(int(grid.runs.sum()))
            yield grid


def _batch_points(
    job: Job, finished: Iterable[PartialSummary | FinishedPoints]
) -> Generator[FinishedPoints]:
    """Batches of one kind, with statistics in the structure of the trial's records."""

    def get_batch_key(item: PartialSummary | FinishedPoints) -> tuple[int, ...]:
        if isinstance(item, FinishedPoints):
            return item.kind, int(item.points[0]) // _POINTS_PER_BATCH
        kind = int(job.kinds[item.point])
        return kind, item.point // _SUMMARIES_PER_BATCH, len(item.summary.kept)

    for (kind, *_), group in itertools.groupby(finished, get_batch_key):
        layout, items = job.programs[kind].layout, list[Any](group)
        if isinstance(items[0], PartialSummary):
            points, runs = np.transpose([(item.point, item.run_count) for item in items])
            statistics = compute_statistics([item.summary for item in items], layout)
        else:
            parts = ((grid.points, grid.runs, grid.statistics) for grid in items)
            points, runs, statistics = jax.tree.map(lambda *x: np.concatenate(x), *parts)
        yield FinishedPoints(kind, points, runs, unflatten_statistics(statistics, layout))


def _load_outdated_results(job: Job, checkpoint: Checkpoint) -> Results:
    """The results that other code stored, to which the current code must add no runs."""

    def load_point(point: int) -> PartialSummary:
        if partials := checkpoint.load_partials(point, job.runs.stop):
            return merge_partials(partials)
        layout = job.programs[job.kinds[point]].layout
        return PartialSummary(point, 0, 0, Summary.make_empty(layout))

    is_complete = (
        checkpoint.get_completed_runs(np.ones(job.point_count, int)) == job.runs.stop
    ).all()
    suffix = "" if is_complete else " Some points are unfinished; see runs_held."
    warnings.warn(
        f"{checkpoint.path} is from {checkpoint.outdated_reason}. This is the stored result; to "
        f"recompute it, start a new checkpoint.{suffix}",
        stacklevel=5,
    )
    batches = _batch_points(job, map(load_point, range(job.point_count)))
    return Results(batches, "unknown", checkpoint.provenance.version)
