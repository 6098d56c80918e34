"""Coverages that also keep the sums over disjoint groups of targets within limits."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from nljax import checks
from nljax.numerics.budget import Limits, bisect_price

_ACTIVE_TOLERANCE = 1e-9
"""A limit is active if the group's sum is within this distance of it."""


def encode_groups(groups: Any, targets: int) -> tuple[Int[np.ndarray, " N"], list[Any]]:
    """Each target's group as an index into the sorted labels, and those labels."""
    if not checks.is_concrete(groups):
        raise ValueError("groups cannot be traced; pass a list or a NumPy array.")
    array = np.asarray(groups, dtype=object)
    is_label = [isinstance(label, str | int | np.integer) for label in array.ravel()]
    if array.shape != (targets,) or not all(is_label):
        raise ValueError(
            f"groups must name or number the group of each of the {targets} targets, "
            f"but it is {groups!r:.60}."
        )
    labels = sorted(set(array.tolist()), key=lambda label: (isinstance(label, str), label))
    indices = {label: index for index, label in enumerate(labels)}
    return np.array([indices[label] for label in array.tolist()]), labels


class GroupLimits(NamedTuple):
    """`Limits`, and min_sum ≤ Σ coverage ≤ max_sum over each of D groups."""

    low: Any
    high: Any
    budget: Any
    group: Int[Any, " N"]
    min_sum: Float[Any, " D"]
    max_sum: Float[Any, " D"]

    @classmethod
    def from_arguments(cls, limits: Limits, groups: Any, lower: Any, upper: Any) -> "GroupLimits":
        group, labels = encode_groups(groups, len(limits.low))
        sizes = np.bincount(group).astype(float)
        min_sum = _check_group_limit("group_lower", lower, labels, 0 * sizes)
        max_sum = _check_group_limit("group_upper", upper, labels, sizes)
        self = cls(*limits, group, min_sum, max_sum)
        if checks.is_concrete(self):
            minimum = self.min_coverage
            maximum = np.minimum(max_sum, np.bincount(group, limits.high))
            if (is_infeasible := minimum > maximum + 1e-12).any():
                first = is_infeasible.argmax()
                raise ValueError(
                    f"The limits ask at least {minimum[first]:g} and at most {maximum[first]:g} of "
                    f"coverage for group {labels[first]!r}; widen its limits or its targets'."
                )
            total = minimum.sum()
            rule = f"at least {total:g}, which the groups' lower limits need"
            checks.require_entries("budget", self.budget, lambda b: b >= total * (1 - 1e-12), rule)
        return self

    @property
    def min_coverage(self) -> Float[np.ndarray, " D"]:
        """Each group's minimum total coverage."""
        return np.maximum(self.min_sum, np.bincount(self.group, self.low))

    def sum_groups(self, values: Float[Array, " N"]) -> Float[Array, " D"]:
        return jax.ops.segment_sum(values, self.group, len(self.min_sum))

    def project_coverage(
        self, x: Float[Array, " N"], scale: Float[Array, " N"] | float = 1.0
    ) -> tuple[Float[Array, " N"], Float[Array, ""]]:
        """As in `Limits`. A group follows the common price until its sum meets a limit.

        So the projections onto `min_sum` and `max_sum` serve as per-target limits.
        """
        low = self._project_to_sums(x, scale, self.min_sum)
        high = self._project_to_sums(x, scale, self.max_sum)
        return Limits(low, high, self.budget).project_coverage(x, scale)

    def _project_to_sums(self, x: Array, scale: Any, total: Float[Array, " D"]) -> Array:
        """clip(x − price·scale), at prices of either sign that bring the sums nearest `total`."""

        def apply_prices(prices: Array) -> Array:
            return jnp.clip(x - prices[self.group] * scale, self.low, self.high)

        min_price, max_price = ((x - self.high) / scale).min(), ((x - self.low) / scale).max()
        low, high = jnp.full(len(total), min_price), jnp.full(len(total), max_price)
        bracket = bisect_price(lambda p: self.sum_groups(apply_prices(p)), total, low, high)
        above, below = map(apply_prices, bracket)
        # The price may lack precision, so interpolate linearly between the bracket's coverages.
        gap = self.sum_groups(above - below)
        fraction = jnp.clip((total - self.sum_groups(below)) / jnp.where(gap > 0, gap, 1), 0, 1)
        return jnp.clip(below + fraction[self.group] * (above - below), self.low, self.high)

    def is_below_upper(self, coverage: Float[Array, " N"]) -> Bool[Array, " N"]:
        """Whether each target's group has a sum below its upper limit."""
        return (self.sum_groups(coverage) <= self.max_sum - _ACTIVE_TOLERANCE)[self.group]

    def apply_active_limits(
        self, coverage: Float[Array, " N"], optimum: Float[Array, " N"], free: Bool[Array, " N"]
    ) -> tuple[Float[Array, " N"], Bool[Array, " N"]]:
        """Enforce the limits active at `optimum` by shifting each group's `free` targets equally.

        Also return the mask of the targets that remain free.
        """
        total = self.sum_groups(optimum)
        at_min = abs(total - self.min_sum) < _ACTIVE_TOLERANCE
        at_max = abs(total - self.max_sum) < _ACTIVE_TOLERANCE
        deficit = jnp.where(at_max, self.max_sum, self.min_sum) - self.sum_groups(coverage)
        is_shifted = free & (at_min | at_max)[self.group]
        shift = deficit / jnp.maximum(self.sum_groups(is_shifted.astype(float)), 1)
        return coverage + is_shifted * shift[self.group], free & ~is_shifted


def _check_group_limit(name: str, value: Any, labels: list[Any], default: np.ndarray) -> Any:
    if value is None:
        return default
    if hasattr(value, "to_dict"):
        value = value.to_dict()
    if isinstance(value, Mapping):
        for label in value:
            checks.check_choice("group", label, labels)
        value = [value.get(label, x) for label, x in zip(labels, default, strict=True)]
    elif checks.as_numeric_array(name, value).size > 1 and isinstance(labels[-1], str):
        raise ValueError(
            f"Named groups take {name} as a mapping, like {{{labels[-1]!r}: 1.5}}, "
            "so that no order is guessed."
        )
    limit = checks.broadcast_vector(name, checks.check_finite(name, value), len(labels), "group")
    checks.require_entries(name, limit, lambda x: x >= 0, "0 or more")
    return limit
