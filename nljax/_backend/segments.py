"""Sums and maxima over groups of the last axis, where the groups are known before tracing."""

from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Shaped

from nljax._backend.device import is_cpu

IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def reduce_by_group(
    operation: Literal["add", "max"], values: Shaped[Array, "*rest N"], group: Int[np.ndarray, " N"]
) -> Shaped[Array, "*rest G"]:
    """Groups are numbered from 0, and none is empty."""
    identity, sizes = 0 if operation == "add" else -np.inf, np.bincount(group)
    if is_cpu():
        empty = jnp.full_like(values, identity, shape=(*values.shape[:-1], len(sizes)))
        return getattr(empty.at[..., group], operation)(values, **IN_BOUNDS)

    # A GPU scatters by atomic operations, which wait for each other and add in no fixed order. So
    # groups of like size are gathered into the rows of a table, at most half of which is padding.
    members, starts = np.argsort(group, kind="stable"), sizes.cumsum() - sizes
    size_class, parts = np.ceil(np.log2(sizes)), []
    for class_index in np.unique(size_class):
        rows = np.flatnonzero(size_class == class_index)
        columns = np.arange(sizes[rows].max())
        indices = members.take(starts[rows, None] + columns, mode="clip")
        table = jnp.where(
            columns < sizes[rows, None], values.at[..., indices].get(**IN_BOUNDS), identity
        )
        parts.append(table.sum(-1) if operation == "add" else table.max(-1))
    order = np.argsort(size_class, kind="stable").argsort()
    return (
        jnp.concatenate(parts, -1).at[..., order].get(**IN_BOUNDS) if len(parts) > 1 else parts[0]
    )
