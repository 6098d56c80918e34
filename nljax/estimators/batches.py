"""Map a kernel over a batch of count tables, after checking that it fits in memory."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from nljax._backend.batching import map_runs
from nljax._backend.device import choose_chunk_width, count_cores, is_cpu, require_memory

# Floats per cell of a run, and per entry of its widest array, fitted to what XLA allocates.
_NUMBERS_PER_CELL, _NUMBERS_PER_ENTRY = 64, 8


def count_cells_per_run(counts_shape: tuple[int, ...]) -> int:
    """For counts (..., K, N). For K > 3 each target's K×K products dominate, unless K ≫ N."""
    *_, coverage_count, target_count = counts_shape
    return coverage_count * target_count * max(min(coverage_count, 2 * target_count + 36) // 3, 1)


def expand_batch_rank(array: Any, core_rank: int, batch_rank: int) -> Any:
    """Prepend axes of length 1 until `batch_rank` axes precede the last `core_rank`."""
    missing = batch_rank + core_rank - array.ndim
    return array.reshape((1,) * missing + array.shape) if missing else array


def map_tables(
    kernel: Callable[[Any, Any], Any],
    shared: Any,
    per_run: Any,
    counts_shape: tuple[int, ...],
    *,
    cells: int | None = None,
    entries_per_cell: int = 1,
    passes: int = 1,
    width: int | None = None,
) -> Any:
    """`map_runs` for a kernel that works on a table (K, N), given the shape (*batch, K, N).

    It makes about `passes` passes over arrays of `entries_per_cell` × `cells` entries.
    """
    *batch_shape, coverage_count, target_count = counts_shape
    arrays = jax.tree.leaves(eqx.filter(per_run, eqx.is_array))
    run_count = math.prod(np.broadcast_shapes(*(x.shape[: len(batch_shape)] for x in arrays)))
    cells = cells or count_cells_per_run(counts_shape)
    width = width or choose_chunk_width(entries_per_cell * cells)
    concurrent_runs = min(run_count, width * (count_cores() if is_cpu() else 1))
    per_cell = _NUMBERS_PER_CELL + _NUMBERS_PER_ENTRY * entries_per_cell
    require_memory(
        f"{run_count:,} fits of {target_count:,} targets under {coverage_count:,} coverages",
        3 * run_count * target_count + per_cell * concurrent_runs * cells,
        "ask for fewer at a time, or merge similar coverages",
    )
    work = passes * entries_per_cell * cells
    return map_runs(kernel, shared, per_run, len(batch_shape), width, work)
