"""The compiled unit of work: a range of runs at one or more points, summarized."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from nljax._backend import cache, tiers
from nljax._backend.compilation import get_cache_key, use_tracing_config
from nljax._backend.device import choose_gpu_width, is_cpu
from nljax._backend.interpreter import hoist_invariants
from nljax.montecarlo.histograms import DenseHistograms, Histograms, Span
from nljax.montecarlo.lanes import BlockPlan, ceil_power_of_two
from nljax.montecarlo.moments import Moments
from nljax.montecarlo.sorted_keys import SortedKeys, encode_values
from nljax.montecarlo.summary import GridSummary, Record, Summary
from nljax.montecarlo.trial import Program


class BlockShape(NamedTuple):
    """The static arguments of a block, besides its program."""

    width: int
    columns: int
    """Lane i adds to accumulator i mod `columns`. A CPU has one for each lane, which needs no
    reduction in the loop. A GPU has one for each point, which keeps the transfer small."""
    kept_chunks: int
    """The chunks whose kept values are stored."""
    key_chunks: int
    """The chunks whose sort keys are stored; 0 for a single point, which fills histograms."""
    is_varying: tuple[bool, ...]

    @classmethod
    def from_plan(cls, plan: BlockPlan, run_count: int, keep: int) -> "BlockShape":
        (width, chunks), is_grid = plan.sizes, plan.point_count > 1
        if not is_cpu() and not is_grid:
            width = choose_gpu_width(run_count, width)
        min_lanes_per_point = 1 if is_grid and is_cpu() else width // plan.point_count
        max_chunks = plan.sizes.run_count // width
        kept_chunks = min(max(ceil_power_of_two(keep) // min_lanes_per_point, 1), max_chunks)
        columns = width if is_cpu() else plan.point_count
        return cls(width, columns, kept_chunks, chunks if is_grid else 0, plan.is_varying)


class _Accumulators(NamedTuple):
    totals: Float[Any, "T columns"]
    moments: Moments
    coarse: Any
    """For one point, dense histogram counts over all floats. For several, sort keys."""
    fine: Any
    """For one point, `DenseHistograms`. For several, sort keys."""
    kept: Float[Any, "chunks E width"]


def compute_block(
    program: Program, shape: BlockShape, data: list[Array], bounds: Int[Array, " 3"]
) -> _Accumulators:
    """Summarize runs `start` to `stop` at `point_count` points, the three entries of `bounds`.

    A varying data leaf has one row for each of the `columns`.
    """
    sizes, width, (start, stop, point_count) = program.layout.count_entries(), shape.width, bounds
    if not shape.key_chunks or not is_cpu():
        point_count = shape.columns if shape.key_chunks else 1  # A static divisor is cheaper.
    lanes_per_point, run_offsets = width // point_count, jnp.arange(width) // point_count
    for index in np.flatnonzero(shape.is_varying):
        data[index] = jnp.tile(jnp.moveaxis(data[index], 0, -1), width // shape.columns)
    compute_records = hoist_invariants(program.get_jaxpr(), data)
    full_span = Span.make_full(sizes.coarse)

    def split_columns(values: Shaped[Array, "E width"]) -> Shaped[Array, "E _ columns"]:
        return values.reshape(len(values), width // shape.columns, shape.columns)

    def add_chunk(chunk: Array, state: _Accumulators) -> _Accumulators:
        runs = start + chunk * lanes_per_point + run_offsets
        is_counted = (runs < stop) & (run_offsets < lanes_per_point)
        # Lanes past `stop` repeat the last run, so that a trial gets only valid run numbers.
        records = Record(*compute_records(jnp.minimum(runs, stop - 1)))
        coarse, fine = state.coarse, state.fine
        if shape.key_chunks:
            coarse = coarse.at[chunk].set(encode_values(records.coarse, is_counted, coarse.dtype))
            fine = fine.at[chunk].set(encode_values(records.fine, is_counted, fine.dtype))
        else:
            _, coarse = DenseHistograms(full_span, coarse).add_values(records.coarse, is_counted)
            if sizes.fine:
                fine = fine.widen_span(records.fine, is_counted)
                fine = fine.add_values(records.fine, is_counted)
        values = split_columns(jnp.where(is_counted, records.moments, jnp.nan))
        return _Accumulators(
            state.totals + split_columns(jnp.where(is_counted, records.totals, 0)).sum(1),
            state.moments.merge_with(Moments.from_values(values, axis=1)),
            coarse,
            fine,
            state.kept.at[chunk].set(records.kept, mode="drop"),
        )

    def allocate_keys(entries: int, dtype: type) -> Array:
        return jnp.full((shape.key_chunks, entries, width), jnp.iinfo(dtype).max, dtype)

    if shape.key_chunks:
        histograms = allocate_keys(sizes.coarse, np.int16), allocate_keys(sizes.fine, np.int64)
    else:
        spans = full_span, Span.make_empty(sizes.fine)
        coarse, fine = map(DenseHistograms.make_empty, spans)
        histograms = coarse.counts, fine
    state = _Accumulators(
        jnp.zeros((sizes.totals, shape.columns)),
        Moments(*jnp.zeros((3, sizes.moments, shape.columns))),
        *histograms,
        jnp.zeros((shape.kept_chunks, sizes.kept, width)),
    )
    state = lax.fori_loop(0, -((start - stop) // lanes_per_point), add_chunk, state)
    if shape.key_chunks and not is_cpu():
        coarse, fine = (
            lax.sort(_gather_by_point(keys, shape.columns), is_stable=False)
            for keys in (state.coarse, state.fine)
        )
        state = state._replace(coarse=coarse, fine=fine)
    # Fetching an array costs more than a short block's runs, even if the array is empty.
    return jax.tree.map(lambda x: x if x.size else None, state)


def _gather_by_point(by_chunk: Shaped[Any, "chunks E width"], point_count: int) -> Any:
    """Rearrange per-lane values to the axes (points, E, runs)."""
    chunks, entries, width = by_chunk.shape
    lanes_per_point = width // point_count
    lanes = by_chunk[..., : lanes_per_point * point_count]
    by_point = lanes.reshape(chunks, entries, lanes_per_point, point_count).transpose(3, 1, 0, 2)
    return by_point.reshape(point_count, entries, chunks * lanes_per_point)


class BlockRunner:
    """Computes one program's blocks, on the current device and from any thread."""

    def __init__(self, program: Program) -> None:
        self.program, self._empty = program, Summary.make_empty(program.layout)
        self._key = get_cache_key(program.analysis)

    def summarize_point(
        self, plan: BlockPlan, data: list[np.ndarray], runs: range, keep: int, unoptimized: bool
    ) -> Summary:
        """Runs with a number below `keep` are kept."""
        block = self._run_block(plan, data, runs, keep, unoptimized)
        totals, moments, kept = self._merge_lanes(block, plan, runs, keep)
        summary = self._empty._replace(
            totals=totals[0], moments=Moments(*(x[0] for x in moments)), kept=kept.ravel()
        )
        if block.coarse is not None:
            dense = DenseHistograms(summary.coarse.span, block.coarse)
            summary = summary._replace(coarse=Histograms.from_dense(dense))
        if block.fine.counts is not None:
            summary = summary._replace(fine=Histograms.from_dense(block.fine))
        return summary

    def summarize_grid(
        self, plan: BlockPlan, data: list[np.ndarray], runs: range, keep: int, unoptimized: bool
    ) -> GridSummary:
        """Summarize `plan.point_count` points. If `data` has fewer, its last is repeated."""
        block = self._run_block(plan, data, runs, keep, unoptimized)
        chunk_count = -(-len(runs) // (plan.sizes.width // plan.point_count))

        def sort_keys(keys: np.ndarray | None) -> SortedKeys:
            if keys is None:
                return SortedKeys(np.zeros((plan.point_count, 0, len(runs)), np.int64))
            if not is_cpu():
                return SortedKeys(keys)
            return SortedKeys.from_unsorted(_gather_by_point(keys[:chunk_count], plan.point_count))

        totals, moments, kept = self._merge_lanes(block, plan, runs, keep)
        return GridSummary(totals, moments, sort_keys(block.coarse), sort_keys(block.fine), kept)

    def _run_block(
        self, plan: BlockPlan, data: list[np.ndarray], runs: range, keep: int, unoptimized: bool
    ) -> Any:
        shape, arguments = prepare_block(plan, data, runs, keep)
        block = self._get_executable(shape, unoptimized, arguments)(*arguments)
        return jax.tree.map(np.asarray, block)

    def _merge_lanes(
        self, block: Any, plan: BlockPlan, runs: range, keep: int
    ) -> tuple[Float[np.ndarray, "P T"], Moments, Float[np.ndarray, "P kept E"]]:
        """Each point's totals, moments and kept runs."""
        point_count = plan.point_count

        def split_points(columns: np.ndarray | None) -> Float[np.ndarray, "P _ entries"]:
            if columns is None:
                return np.zeros((point_count, 1, 0))
            used = columns[:, : columns.shape[1] // point_count * point_count]
            return used.reshape(len(columns), -1, point_count).T

        with np.errstate(all="ignore"):
            totals = split_points(block.totals).sum(1)
        moments = Moments(*map(split_points, block.moments)).merge_along(1)
        kept = np.zeros((point_count, 0, 0))
        if block.kept is not None:
            kept_count = len(range(runs.start, min(runs.stop, keep)))
            chunk_count = -(-kept_count // (block.kept.shape[-1] // point_count))
            by_point = _gather_by_point(block.kept[:chunk_count], point_count)
            kept = by_point[..., :kept_count].swapaxes(1, 2).copy()
        return totals, moments, kept

    def _get_executable(
        self, shape: BlockShape, unoptimized: bool, arguments: tuple[Any, ...]
    ) -> Callable[..., Any]:
        @use_tracing_config()
        def lower_block() -> jax.stages.Lowered:
            return jax.jit(functools.partial(compute_block, self.program, shape)).lower(*arguments)

        key = self._key._replace(text=f"{self._key.text} {shape}")
        options = tiers.get_options(unoptimized, tiers.SINGLE_THREAD_OPTIONS)
        return cache.get_executable(key, lower_block, options)


def prepare_block(
    plan: BlockPlan, data: list[np.ndarray], runs: range, keep: int
) -> tuple[BlockShape, tuple[Any, ...]]:
    """The static and the traced arguments of `compute_block`."""
    shape, data = BlockShape.from_plan(plan, len(runs), keep), list(data)
    for index in np.flatnonzero(plan.is_varying):
        data[index] = data[index].take(np.arange(shape.columns) % plan.point_count, 0, mode="clip")
    return shape, (data, np.array([runs.start, runs.stop, plan.point_count]))
