"""The levels of one grid axis, stacked so that any set of points can index them at once."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from nljax.montecarlo.trial import get_data, is_data

Index = int | Int[np.ndarray, "..."] | np.integer
"""One index, or a vector of indices whose levels or points are of one kind."""


@dataclass(frozen=True)
class Levels:
    """A sequence of pytrees. Those of one kind differ only in the values of their data leaves."""

    kinds: Int[np.ndarray, " levels"]
    stacks: list[Any]
    """For each kind, a pytree whose data leaves start with an axis over that kind's levels."""
    rows: Int[np.ndarray, " levels"]
    """Each level's index in its stack."""

    @classmethod
    def from_trees(cls, trees: Sequence[Any]) -> "Levels":
        def stack_leaves(*leaves: Any) -> Any:
            return np.array(leaves) if is_data(leaves[0]) else leaves[0]

        kinds, rows, stacks = assign_kinds(trees), np.zeros(len(trees), int), []
        for members in group_by_kind(kinds):
            rows[members] = np.arange(len(members))
            stacks.append(jax.tree.map(stack_leaves, *(trees[index] for index in members)))
        return cls(kinds, stacks, rows)

    @classmethod
    def from_stack(cls, stack: Any) -> "Levels":
        level_count = len(get_data(stack)[0])
        return cls(np.zeros(level_count, int), [stack], np.arange(level_count))

    def __len__(self) -> int:
        return len(self.kinds)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Index) -> Any:
        """A vector `index` adds a first axis to the data leaves, unless their kind has one level.

        Leaves without that axis are shared by all lanes, which saves memory traffic.
        """

        def take_rows(leaf: Any) -> Any:
            if not is_data(leaf):
                return leaf
            return leaf[self.rows[index] if len(leaf) > 1 else 0, ...]

        return jax.tree.map(take_rows, self.stacks[self.kinds[np.ravel(index)[0]]])

    def get_representatives(self) -> list[Any]:
        """The first level of each kind."""
        return [self[index] for index in find_first_indices(self.kinds)]


def assign_kinds(trees: Iterable[Any]) -> Int[np.ndarray, " trees"]:
    """Numbers from 0, which are equal for trees that differ only in their data's values."""

    def get_signature(leaf: Any) -> Hashable:
        if is_data(leaf):
            return leaf.shape, leaf.dtype
        return (type(leaf), leaf) if isinstance(leaf, str | int | float) else id(leaf)

    kinds: dict[Hashable, int] = {}
    flat = list(map(jax.tree.flatten, trees))
    signatures = ((structure, *map(get_signature, leaves)) for leaves, structure in flat)
    return np.array([kinds.setdefault(signature, len(kinds)) for signature in signatures])


def group_by_kind(kinds: Int[np.ndarray, " n"]) -> list[Int[np.ndarray, "..."]]:
    """The ascending indices of each kind."""
    return np.split(np.argsort(kinds, kind="stable"), np.bincount(kinds).cumsum()[:-1])


def find_first_indices(kinds: Int[np.ndarray, " n"]) -> list[int]:
    return [int(indices[0]) for indices in group_by_kind(kinds)]


def combine_kinds(*by_axis: Int[np.ndarray, "..."]) -> Int[np.ndarray, " points"]:
    """The kinds of a grid's points, from those along each axis. The last axis varies fastest."""
    kinds = np.zeros(1, int)
    for axis_kinds in by_axis:
        kinds = np.add.outer(kinds * (axis_kinds.max() + 1), axis_kinds).ravel()
    return kinds
