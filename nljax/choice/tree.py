"""Nests within nests: the structure, and its choice probabilities.

A nest's value is V = μ·logsumexp(V_member/μ), with μ = 1/γ and a target's utility as its value.
A member is picked from its nest with probability softmax(V_member/μ), and the root has μ = 1.
"""

import graphlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from nljax.choice.nests import Grouping, Nests
from nljax.choice.probabilities import compute_within_nests

ROOT = -1
"""The parent index of a top-level nest."""


class Level(NamedTuple):
    """Merges the members of the nests of one height. Other nodes pass through unchanged."""

    groups: Nests
    nest: Int[np.ndarray, " groups"]
    """The nest whose γ each group uses; `ROOT`, with γ = 1, for a node that passes through."""


@jax.tree_util.register_static
@dataclass(frozen=True)
class Tree(Grouping):
    """Like `Nests`, it is hashable and has no array leaves."""

    index: tuple[int, ...]
    """Each target's innermost nest, as an index into `labels`."""
    parent: tuple[int, ...]
    """Each nest's parent, as an index into `labels`, or `ROOT`."""
    labels: tuple[int | str, ...]

    @classmethod
    def from_parents(cls, nests: Sequence[Any], parents: Mapping[Any, Any]) -> "Tree":
        """From each target's innermost nest, and the parent of each nest that has one."""
        try:
            graphlib.TopologicalSorter({k: [v] for k, v in parents.items()}).prepare()
        except graphlib.CycleError as error:
            cycle = " contains ".join(map(repr, error.args[1]))
            raise ValueError(f"The nests form a cycle: {cycle}; remove one.") from None
        indices = {name: index for index, name in enumerate(dict.fromkeys(nests))}
        for name in nests:  # A nest with no target among its descendants is omitted.
            while name in parents:
                name = parents[name]
                indices.setdefault(name, len(indices))
        parent = (indices[parents[name]] if name in parents else ROOT for name in indices)
        return cls(tuple(indices[name] for name in nests), tuple(parent), tuple(indices))

    def __repr__(self) -> str:
        return f"Tree.from_parents({[self.labels[nest] for nest in self.index]}, {self.parents})"

    @property
    def compiled_as(self) -> tuple[tuple[int, ...], ...]:
        return self.index, self.parent

    @property
    def parents(self) -> dict[Any, Any]:
        """Each nest's parent, by label. Top-level nests are omitted."""
        pairs = zip(self.labels, self.parent, strict=True)
        return {label: self.labels[parent] for label, parent in pairs if parent != ROOT}

    def list_ancestors(self, nest: int) -> list[int]:
        """Its parent, then its grandparent, and so on."""
        indices = []
        while (nest := self.parent[nest]) != ROOT:
            indices.append(nest)
        return indices

    @cached_property
    def lone(self) -> Bool[np.ndarray, " G"]:
        """Nests of one member, whose γ has no effect."""
        return np.bincount([*self.index, *(nest for nest in self.parent if nest != ROOT)]) == 1

    @cached_property
    def levels(self) -> list[Level]:
        """From the targets up to the children of the root."""
        height = np.full(self.count + 1, -1)  # The longest path down to an innermost nest.
        for nest in set(self.index):
            for distance, ancestor in enumerate([nest, *self.list_ancestors(nest)]):
                height[ancestor] = max(height[ancestor], distance)
        levels, nest_of_node, parent = [], np.array(self.index), np.array([*self.parent, ROOT])
        for level in range(height.max() + 1):
            is_merged = height[nest_of_node] == level
            keys = np.where(is_merged, nest_of_node, self.count + np.arange(len(nest_of_node)))
            _, first, group = np.unique(keys, return_index=True, return_inverse=True)
            groups = Nests(tuple(group.tolist()), tuple(range(len(first))))
            levels.append(Level(groups, np.where(is_merged, nest_of_node, ROOT)[first]))
            nest_of_node = np.where(is_merged, parent[nest_of_node], nest_of_node)[first]
        return levels

    def to_nests(self) -> Nests:
        """The innermost nests, which are all of them unless some have `parents`."""
        return Nests(self.index, self.labels)

    def select_targets(self, mask: Bool[np.ndarray, " N"]) -> "Tree":
        """The tree of the targets in `mask`, without the nests that become empty."""
        nests = [self.labels[self.index[target]] for target in np.flatnonzero(mask)]
        return Tree.from_parents(nests, self.parents)


def build_parent_map(members: Iterable[tuple[str, Any]], describe: Callable[[Any], str]) -> dict:
    """Map each member to its nest, from (nest, member) pairs."""
    parents: dict[Any, str] = {}
    for nest, member in members:
        if (other := parents.setdefault(member, nest)) != nest:
            raise ValueError(
                f"{describe(member)} is in two nests, {other!r} and {nest!r}; put it in one."
            )
    return parents


class TreeChoice(NamedTuple):
    log_probs: Float[Array, "*rest N"]
    logsum: Float[Array, "*rest"]
    """The root's value: the expected maximum utility, up to a constant."""


def compute_tree_choice(
    utility: Float[Array, "... N"],
    mu: Float[Array, "... G"],
    tree: Tree,
    available: Bool[Array, "... N"] | None = None,
) -> TreeChoice:
    """Targets that are not available get −∞."""
    mu = jnp.concatenate([mu, jnp.ones_like(mu[..., :1])], -1)  # Index `ROOT` has μ = 1.
    value, conditionals = utility, []
    for groups, nest in tree.levels:
        within = compute_within_nests(value * groups.spread(1 / mu[..., nest]), groups, available)
        value, available = mu[..., nest] * within.inclusive, ~within.is_empty
        conditionals.append((groups, within))

    value = jnp.where(jnp.asarray(available), value, -jnp.inf)
    log_probs = jax.nn.log_softmax(value)
    for groups, within in reversed(conditionals):
        log_probs = within.shifted + groups.spread(log_probs - within.log_sum)
    return TreeChoice(log_probs, jax.nn.logsumexp(value, -1))
