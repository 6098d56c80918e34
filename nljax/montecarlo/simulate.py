"""`nl.simulate`."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import xarray as xr
from jaxtyping import Array, Int

from nljax import checks
from nljax._backend.device import require_memory
from nljax.montecarlo import factors, variables
from nljax.montecarlo.job import Identity, Job
from nljax.montecarlo.runner import Options, start_job
from nljax.montecarlo.specialization import build_job
from nljax.montecarlo.summary import Record
from nljax.montecarlo.trial import BlockSizes, Program, derive_run_key
from nljax.montecarlo.workers import FinishedPoints

DEFAULT_RUNS = 10_000


def simulate(
    trial: Callable[..., Any],
    grid: Mapping[str, Any] | None = None,
    *,
    runs: int | float = DEFAULT_RUNS,
    seed: int = 0,
    keep: int | float = 0,
    only: int | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    executor: Any = None,
    workers: int | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """Run `trial(key, **factors)` many times at each point of a grid, and summarise its measures.

    The trial is one run, written with JAX, and returns a dict of numbers or arrays. A measure `m`
    gives the variables `m` (its mean), `m_stderr`, `m_sd`, `m_missing` (the share of runs with NaN,
    which the others leave out) and, if it is one number, `m_quantile`. A run's key depends only on
    the seed and the run's number, which a trial with an argument `run` also gets.

    Args:
        grid: Each factor's levels: a list of numbers or names, or a mapping from names to pytrees.
        keep: Adds `m_runs`, the values of this many first runs.
        only: The number of one run to replay alone, in place of `runs` and the checkpoint.
        checkpoint: A file that keeps finished work. The same call goes on from it, also with more
            `runs`, and gives the result of one that was never interrupted.
        executor: A Dask `Client`, or any `concurrent.futures.Executor`, to do the work.
        workers: Local threads, by default enough for every core or GPU. With an `executor`, the
            maximum number of its workers to keep busy, by default 1,024.
        progress: Whether a job that takes over two seconds shows a bar on a terminal.

    Examples:
        >>> import jax, nljax as nl
        >>> def trial(key, shift):
        ...     return {"rejects": abs(shift + jax.random.normal(key)) > 1.96}
        >>> nl.simulate(trial, {"shift": [0, 2.8]}, runs=10**5).rejects.round(2).values.tolist()
        [0.05, 0.8]
    """
    grid, seed = factors.check_grid(trial, grid), checks.check_seed("seed", seed)
    run_count, keep = checks.check_count("runs", runs), checks.check_count("keep", keep, minimum=0)
    run_range = range(run_count)
    if only is not None:
        only, checkpoint = checks.check_count("only", only, minimum=0), None
        run_range, keep = range(only, only + 1), only + 1 if keep else 0
    function = _SimulationTrial(trial, factors.takes_run(trial), keep > 0)
    job = build_job(function, grid, seed, run_range, keep)
    if len(run_range) == 1:
        job = job._replace(programs=list(map(_isolate_callbacks, job.programs)))
    request, hint = (
        f"The results at {job.point_count:,} points",
        "keep fewer runs, or use fewer points",
    )
    require_memory(request, job.point_count * job.numbers_per_point, hint, host=True)
    job, descriptions = job.choose_tier(run_count), _describe_variables(job, grid)

    def build_identity() -> Identity:
        levels = {name: factor.describe_levels() for name, factor in grid.items()}
        settings = {"grid": levels, "seed": seed, "keep": keep, "measures": job.measure_shapes}
        upgrades = {"grid": functools.partial(factors.upgrade_description, grid=grid)}
        return Identity(settings, upgrade_settings=upgrades)

    options = Options(checkpoint, executor, workers, progress)
    with start_job(job, options, build_identity) as results:
        arrays = variables.merge_points(
            (batch.points, _compute_variables(batch, job.programs[batch.kind].layout))
            for batch in results.batches
        )
    arrays = variables.drop_complete_run_counts(arrays, len(run_range))
    labels = {name: factor.labels for name, factor in grid.items()}
    data_vars = variables.label_variables(arrays, descriptions | variables.RUNS_HELD, labels)
    result = variables.build_dataset(data_vars, labels, results, runs=len(run_range), seed=seed)
    return result.assign_coords(kept=[only]) if keep and only else result


class _SimulationTrial(NamedTuple):
    trial: Callable[..., Any]
    takes_run: bool
    keeps_runs: bool

    def __call__(self, arguments: tuple[Any, dict[str, Any]], run: Int[Array, ""]) -> Record:
        seed, levels = arguments
        levels = {name: factors.unwrap_level(level) for name, level in levels.items()}
        run_argument = {"run": run} if self.takes_run else {}
        output = self.trial(derive_run_key(seed, run), **levels, **run_argument)
        output = output._asdict() if hasattr(output, "_asdict") else output
        if not isinstance(output, Mapping) or not output:
            raise ValueError(
                f"trial must return its measures by name, like {{'bias': ...}}, not {output!r:.60}."
            )
        measures = {name: variables.check_measure(name, value) for name, value in output.items()}
        return variables.build_record(measures, self.keeps_runs)


def _isolate_callbacks(program: Program) -> Program:
    """A chunk of one lane, so that `jax.debug.print` prints once."""
    if not program.analysis.is_opaque:
        return program
    trial = program.trial._replace(choose_sizes=functools.partial(BlockSizes, 1, 1))
    return program._replace(trial=trial)


def _describe_variables(job: Job, grid: Iterable[str]) -> variables.Descriptions:
    descriptions, used_names = {}, {*grid, *factors.RESERVED_NAMES[2:]}
    for measure, rank in variables.get_ranks(x.layout.moments for x in job.programs).items():
        axes = variables.name_axes(measure, rank)
        descriptions |= (added := variables.describe_measure(measure, axes, job.keep > 0))
        variables.reserve_names(used_names, measure, [*added, *axes])
    return descriptions


def _compute_variables(batch: FinishedPoints, layout: Record) -> variables.Arrays:
    statistics, values = batch.statistics, {"runs_held": batch.runs}
    for measure in statistics.moments:
        values |= variables.get_measure_arrays(measure, statistics, layout, batch.runs)
    return values | {f"{measure}_runs": kept for measure, kept in statistics.kept.items()}
