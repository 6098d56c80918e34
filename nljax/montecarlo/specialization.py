"""Decide which factors of `simulate` are traced, and which the trial is specialized to.

A traced factor compiles once for all its levels. But a tracer is not a Python number: it cannot be
a shape, it fails `isinstance`, and its integers overflow. So a traced program is accepted only if
no integer can overflow, and it agrees with the trial's own traces at the extreme levels.
"""

import functools
import itertools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from nljax._backend import cache
from nljax._backend.analysis import analyze_equation, analyze_value
from nljax._backend.compilation import get_cache_key
from nljax.montecarlo.block import BlockRunner
from nljax.montecarlo.factors import Factor, Fixed, Number, select_levels
from nljax.montecarlo.job import Job
from nljax.montecarlo.lanes import BlockPlan
from nljax.montecarlo.levels import Index, Levels, combine_kinds, find_first_indices, group_by_kind
from nljax.montecarlo.overflow import may_overflow
from nljax.montecarlo.trial import BlockSizes, Program, Trial, get_data

_MAX_STATIC_FACTORS = 2
"""Larger sets are not searched: all factors are then static."""

_COMPARED_RUNS = 64
"""Enough to distinguish two probabilities, and few enough to cost less than compiling."""


def build_job(
    function: Callable[..., Any], grid: Mapping[str, Factor], seed: int, runs: range, keep: int
) -> Job:
    """Build the job with the fewest static factors that preserve the trial's results."""

    def trace_with(levels: dict[str, Any]) -> Program:
        return Trial.from_function(function, (np.asarray(seed), levels)).trace_program()

    @functools.cache
    def validate_corners() -> None:
        """Trace with concrete levels, so that the trial's value checks run and raise."""
        ends = {name: f.find_extremes(range(len(f.levels))) for name, f in grid.items()}
        for end in (0, -1):
            trace_with({name: Fixed(grid[name].levels[ends[name][end]]) for name in grid})

    def try_static(names: Collection[str]) -> Job | None:
        stacks = {name: factor.stack_levels(name in names) for name, factor in grid.items()}

        def get_arguments(point: Index) -> tuple[np.ndarray, dict[str, Any]]:
            return np.asarray(seed), select_levels(stacks, point)

        kinds = combine_kinds(*(stack.kinds for stack in stacks.values()))
        try:
            programs = [trace_with(get_arguments(i)[1]) for i in find_first_indices(kinds)]
        except Exception:  # A tracer can cause any kind of error.
            if len(names) == len(grid):
                raise
            validate_corners()
            return None
        integers = [x for name in grid.keys() - names for x in _list_integers(stacks[name])]
        if integers and any(may_overflow(p.get_jaxpr(), max(integers)) for p in programs):
            return None
        groups = itertools.product(*(group_by_kind(stack.kinds) for stack in stacks.values()))
        for program, members in zip(programs, groups, strict=True):
            extremes = list(map(Factor.find_extremes, grid.values(), members))
            for rank in range(max(map(len, extremes), default=0)):
                indices = dict(zip(grid, (x[rank % len(x)] for x in extremes), strict=True))
                traced = {name: stacks[name][index] for name, index in indices.items()}
                original = {name: grid[name].levels[index] for name, index in indices.items()}
                original |= {name: traced[name] for name in names}
                if not _agrees_with_numbers(program, trace_with, seed, traced, original):
                    return None
        return Job(programs, kinds, get_arguments, runs, keep)

    if any(factor.has_arrays for factor in grid.values()):
        validate_corners()
    sizes = sorted({*range(min(_MAX_STATIC_FACTORS, len(grid)) + 1), len(grid)})
    candidates = (names for size in sizes for names in itertools.combinations(grid, size))
    return next(filter(None, map(try_static, candidates)))  # The last has no traced factor to fail.


def _list_integers(levels: Levels) -> list[int]:
    """The largest magnitude of each traced integer in the levels."""
    leaves = jax.tree.leaves(levels.stacks, is_leaf=lambda x: isinstance(x, Number))
    return [
        int(abs(x.value).max()) for x in leaves if isinstance(x, Number) and x.value.dtype == int
    ]


def _agrees_with_numbers(
    program: Program, trace_with: Callable[..., Program], seed: int, traced: Any, original: Any
) -> bool:
    """Whether `program` at the `traced` levels computes what the trial does at the `original`."""
    numbers = {x for x in jax.tree.leaves(original) if type(x) in (int, float)}
    if not numbers:
        return True
    exact = trace_with(original)
    if jax.tree.map(np.shape, exact.layout) != jax.tree.map(np.shape, program.layout):
        return False
    if _list_operations(exact, numbers) == _list_operations(program, numbers):
        return True
    if exact.analysis.is_opaque:  # Running a callback could have side effects.
        return False

    def compare_results() -> bool:
        pairs = zip((exact, program), (original, traced), strict=True)
        expected, actual = (_sum_first_runs(p, get_data((np.asarray(seed), x))) for p, x in pairs)
        return np.allclose(actual, expected, rtol=1e-9, atol=0, equal_nan=True)

    inputs = analyze_value([exact.analysis.digest, program.analysis.digest, seed, get_data(traced)])
    return cache.memoize_on_disk(get_cache_key(inputs), compare_results)


def _list_operations(program: Program, levels: set[int | float]) -> list[Any]:
    """The equations and constants of `program`, except `levels` and dtype conversions."""
    jaxpr = program.get_jaxpr()
    operations: list[Any] = [analyze_value(jaxpr.consts).digest]
    for eqn in jaxpr.eqns:
        literals = (np.asarray(v.val) for v in eqn.invars if isinstance(v, Literal))
        operations += [x.tobytes() for x in literals if x.ndim or x.item() not in levels]
        if eqn.primitive.name != "convert_element_type":
            operations += [analyze_equation(eqn).digest, *(v.aval.str_short() for v in eqn.outvars)]
    return [x.lstrip("~") if isinstance(x, str) else x for x in operations]  # "~" marks weak types.


def _sum_first_runs(program: Program, data: list[np.ndarray]) -> np.ndarray:
    width = min(program.choose_sizes().width, _COMPARED_RUNS)
    plan, runner = BlockPlan(BlockSizes(width, 1)), BlockRunner(program)
    moments = runner.summarize_point(plan, data, range(width), keep=0, unoptimized=True).moments
    return np.concatenate([moments.counts, moments.total])
