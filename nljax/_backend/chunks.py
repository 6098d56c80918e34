"""Loops over chunks of a long axis, so that each chunk stays in the processor's cache."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from nljax._backend.device import get_cache_size


def fold_chunks(
    compute: Callable[[Array, Array], Any],
    allocate: Callable[[Any], Array],
    merge: Callable[[Array, Array, Array], Array],
    length: int,
    size: int,
    stop: Any = None,
) -> Any:
    """Apply `state = merge(state, result, start)` to each array of `compute(start, overlap)`.

    The last chunk starts early so that it ends at `length`, and `overlap` counts the entries that
    it repeats. `allocate` gives the first state from a result's shape. The loop ends at `stop`.
    """
    compute, zero = (
        jax.jit(compute),
        jnp.zeros((), int),
    )  # One trace serves the shapes and the loop.
    if size == length:
        return compute(zero, zero)

    def merge_chunk(index: Array, state: Any) -> Any:
        start = jnp.minimum(index * size, length - size)
        results = compute(start, index * size - start)
        return jax.tree.map(lambda old, new: merge(old, new, start), state, results)

    state = jax.tree.map(allocate, jax.eval_shape(compute, zero, zero))
    return lax.fori_loop(0, -(-(length if stop is None else stop) // size), merge_chunk, state)


def sum_over_periods(
    terms: Callable[..., Any],
    counts: Float[Array, "K N"],
    others: tuple[Any, ...],
    entries_per_cell: int,
) -> Any:
    """The sum of `terms(counts, *others)` over chunks of periods, which all arrays start with.

    A period with no counts must add nothing. The widest array has `entries_per_cell`.
    """
    chunk_count = -(-counts.size * entries_per_cell // get_cache_size())
    if (size := -(-len(counts) // chunk_count)) >= len(counts):
        return terms(counts, *others)

    def compute_terms(start: Array, overlap: Array) -> Any:
        chunk = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), (counts, *others))
        return terms(chunk[0] * (jnp.arange(size) >= overlap)[:, None], *chunk[1:])

    return fold_chunks(compute_terms, jnp.zeros_like, lambda a, b, _: a + b, len(counts), size)
