"""Tasks, and the thread pool that distributes them over the local devices."""

import functools
import itertools
import operator
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from importlib.metadata import version
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from nljax._backend.device import count_cores, get_device, is_cpu, list_devices
from nljax._backend.threads import ThreadPool
from nljax.montecarlo.block import BlockRunner
from nljax.montecarlo.job import Job
from nljax.montecarlo.lanes import BlockPlan, Workload, plan_blocks
from nljax.montecarlo.partial_summaries import PartialSummary, append_partial
from nljax.montecarlo.summary import Record
from nljax.montecarlo.trial import Program

_TASK_SECONDS = 0.03
"""Long enough to amortize a task's dispatch, and short enough to balance the threads' load."""

TASKS_PER_WORKER = 3

_thread_indices, _thread_state = itertools.count(), threading.local()


@functools.cache
def get_versions() -> dict[str, str]:
    return {name: version(name) for name in ("nljax", "jax", "optax", "numpy")}


class Hardware(NamedTuple):
    kind: str
    plans: list[BlockPlan]
    """For each program."""

    @classmethod
    def inspect_local(cls, programs: Sequence[Program], workloads: list[Workload]) -> "Hardware":
        return cls(get_device().device_kind, list(map(plan_blocks, programs, workloads)))


class RunRange(NamedTuple):
    """Runs at the points of one block. A single point's range may span several blocks."""

    kind: int
    points: Int[np.ndarray, " n"]
    runs: range
    data: list[np.ndarray]
    plan: BlockPlan


class Task(NamedTuple):
    ranges: list[RunRange]
    keep: int
    unoptimized: bool
    is_checkpointed: bool


class FinishedPoints(NamedTuple):
    """Points of one kind that have all their runs."""

    kind: int
    points: Int[np.ndarray, " n"]
    runs: Int[np.ndarray, " n"]
    """The requested number, unless they come from an outdated checkpoint."""
    statistics: Record


class TaskResult(NamedTuple):
    partials: list[PartialSummary]
    """Of the single points, in order."""
    grids: list[FinishedPoints]
    """Of the blocks of several points, with flat statistics."""
    grid_partials: list[PartialSummary]
    """The same points, if the task is checkpointed."""
    seconds: float


class Pool(NamedTuple):
    submit: Callable[[Task], Any]
    """Returns an object with a future's `result` and `cancel`."""
    hardware: Hardware
    max_pending: int
    task_seconds: float


def run_task(
    get_runner: Callable[[int], BlockRunner], task: Task, devices: Sequence[Any]
) -> TaskResult:
    """Run a task on this thread's device. `get_runner` takes a kind."""
    if not hasattr(_thread_state, "index"):
        _thread_state.index = next(_thread_indices)
    partials, grids, grid_partials, start_time = [], [], [], time.perf_counter()
    with jax.default_device(devices[_thread_state.index % len(devices)]):
        for kind, points, runs, data, plan in task.ranges:
            runner, options = get_runner(kind), (task.keep, task.unoptimized)
            if plan.point_count == 1:
                for offset in range(0, len(runs), plan.runs_per_block):
                    block = runs[offset : offset + plan.runs_per_block]
                    summary = runner.summarize_point(plan, data, block, *options)
                    partial = PartialSummary(points.item(), block.start, block.stop, summary)
                    partials = append_partial(partials, partial)
                continue
            padded = runner.summarize_grid(plan, data, runs, *options)
            grid = jax.tree.map(operator.itemgetter(slice(len(points))), padded)
            run_counts = np.full(len(points), len(runs))
            grids.append(FinishedPoints(kind, points, run_counts, grid.compute_statistics()))
            if task.is_checkpointed:
                for point, summary in zip(points.tolist(), grid.split_points(), strict=True):
                    grid_partials.append(PartialSummary(point, runs.start, runs.stop, summary))
    return TaskResult(partials, grids, grid_partials, time.perf_counter() - start_time)


@contextmanager
def open_local_pool(job: Job, workers: int | None) -> Generator[Pool]:
    devices, runners = list_devices(), list(map(BlockRunner, job.programs))
    # A GPU's second thread has the next block ready when the first one's is fetched.
    workers = workers or (max(count_cores(), len(devices)) if is_cpu() else 2 * len(devices))
    with ThreadPool(workers) as threads:

        def submit_task(task: Task) -> Future:
            return threads.submit(run_task, runners.__getitem__, task, devices)

        hardware = Hardware.inspect_local(job.programs, job.get_workloads())
        yield Pool(submit_task, hardware, TASKS_PER_WORKER * workers, _TASK_SECONDS)
