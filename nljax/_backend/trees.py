"""Split a pytree into data leaves, which are traced, and a hashable static part."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import equinox as eqx
import jax


class Static(NamedTuple):
    structure: Any
    leaves: tuple[tuple[type, Any] | None, ...]
    """None for a data leaf. The type is kept since `True`, `1` and `1.0` compare equal."""

    def combine(self, data: Iterable[Any]) -> Any:
        data = iter(data)
        return self.structure.unflatten(next(data) if x is None else x[1] for x in self.leaves)

    def __reduce__(self) -> tuple[Any, ...]:
        """As a tree, because an Equinox module's structure does not survive pickling."""
        return _restore_static, (self.combine(itertools.repeat(...)),)


def _restore_static(tree: Any) -> Static:
    return split_tree(tree, lambda leaf: leaf is ...)[1]


def split_tree(tree: Any, is_data: Callable[[Any], bool] = eqx.is_array) -> tuple[list, Static]:
    leaves, structure = jax.tree.flatten(tree)
    static_leaves = tuple(None if is_data(leaf) else (type(leaf), leaf) for leaf in leaves)
    return list(filter(is_data, leaves)), Static(structure, static_leaves)
