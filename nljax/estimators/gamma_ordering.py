"""Reparameterize the constraint that each nest's γ is at least its ancestors' as a box.

The search moves a position t within the box. With the ceiling m, the minimum μ of the ancestors,

    μ = low + (t − low)·(m − low)/(high − low),

so that the box maps onto the μ with low ≤ μ ≤ m, and t = high means "equal to the parent".
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from nljax.choice.tree import Tree
from nljax.estimators.bounds import Box


class GammaOrder(NamedTuple):
    """The partial order on groups of nests that share a γ."""

    inside: Bool[Any, "G G"]
    """Whether the row's group lies, at any depth, inside the column's."""
    ancestor_groups: Int[Any, "G max_ancestors"]
    """`inside` as indices, padded with −1. A derivative through `inside` would hold G² numbers
    for every parameter."""
    depth: int

    @classmethod
    def build_empty(cls) -> "GammaOrder":
        return cls(np.zeros((0, 0), bool), np.zeros((0, 0), int), depth=0)

    @classmethod
    def from_tree(cls, tree: Tree, group: Int[np.ndarray, " nests"]) -> "GammaOrder":
        inside = np.zeros((group.max() + 1,) * 2, bool)
        for nest in np.flatnonzero(~tree.lone).tolist():
            inside[
                group[nest], [group[k] for k in tree.list_ancestors(nest) if not tree.lone[k]]
            ] = True
        np.fill_diagonal(inside, False)
        depth, reached = 0, inside
        while reached.any():
            if reached.diagonal().any():
                raise ValueError(
                    "Two nests share a gamma but a nest between them does not; share it there too."
                )
            depth, inside, reached = depth + 1, inside | reached, reached @ inside
        columns = np.sort(np.where(inside, np.arange(len(inside)), -1))
        return cls(inside, columns[:, -max(inside.sum(1).max(), 1) :], depth)

    def narrow_box(self, box: Box) -> Box:
        """A fixed γ is a bound for its nest's ancestors and descendants."""
        low = np.maximum(box.low, np.where(self.inside, box.low[:, None], -np.inf).max(0))
        high = np.minimum(box.high, np.where(self.inside, box.high, np.inf).min(1))
        return Box(np.where(box.fixed, box.low, low), np.where(box.fixed, box.high, high))

    def _compute_ceiling(self, mu: Float[Any, " G"], box: Box) -> Float[Array, " G"]:
        ancestor_mu = jnp.append(mu, jnp.inf)[self.ancestor_groups].min(1)
        # Not `minimum`, whose derivative is a half where a parent lies on its bound.
        return jnp.where((ancestor_mu <= box.high) & ~box.fixed, ancestor_mu, box.high)

    def compute_mu(self, position: Float[Array, " G"], box: Box) -> Float[Array, " G"]:
        mu, fraction = position, (position - box.low) / jnp.where(box.fixed, 1, box.high - box.low)
        for _ in range(self.depth):
            ceiling = self._compute_ceiling(mu, box)
            mu = (1 - fraction) * box.low + fraction * ceiling  # Exact at both ends.
        return mu

    def compute_position(self, mu: Float[Any, " G"], box: Box) -> Float[Any, " G"]:
        """Map a starting μ to its position t."""
        if not self.depth:
            return mu
        mu_range = self._compute_ceiling(mu, box) - box.low
        fraction = jnp.where(mu_range > 0, (mu - box.low) / mu_range, 1)
        return box.low + fraction * (box.high - box.low)
