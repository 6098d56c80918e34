"""Means and standard deviations that merge without catastrophic cancellation."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float


class Moments(NamedTuple):
    """Of each entry, over the runs in which it is not NaN. The arrays are NumPy's or JAX's."""

    counts: Float[Any, "*entries"]
    total: Float[Any, "*entries"]
    sum_squares: Float[Any, "*entries"]
    """Σ(x − mean)². Σx² would lose all precision if the deviations are small beside the mean."""

    @classmethod
    def make_empty(cls, entries: int) -> "Moments":
        return cls(np.zeros(entries), np.zeros(entries), np.zeros(entries))

    @classmethod
    def from_values(cls, values: Float[Array, "..."], axis: int) -> "Moments":
        is_present = ~jnp.isnan(values)
        totals = jnp.where(is_present, values, 0)
        # The sums of squares are 0, or NaN for an infinite value.
        return cls(is_present.astype(float), totals, 0 * totals).merge_along(axis)

    @np.errstate(all="ignore")
    def merge_along(self, axis: int) -> "Moments":
        """Merge the groups on `axis`: sum_squares = Σ sum_squaresᵢ + Σ nᵢ·(meanᵢ − mean)²."""
        if self.counts.shape[axis] == 1:
            return Moments(*(x.squeeze(axis) for x in self))
        counts, total = (x.sum(axis, keepdims=True) for x in (self.counts, self.total))
        delta = self.total / _make_divisor(self.counts) - total / _make_divisor(counts)
        sum_squares = (self.sum_squares + self.counts * delta * delta).sum(axis)
        return Moments(counts.squeeze(axis), total.squeeze(axis), sum_squares)

    @np.errstate(all="ignore")  # An infinite value has a mean, but no variance.
    def merge_with(self, other: "Moments") -> "Moments":
        """Chan, Golub and LeVeque's update: `sum_squares` grows by δ²·n₁n₂/(n₁ + n₂)."""
        counts = self.counts + other.counts
        delta = self.total / _make_divisor(self.counts) - other.total / _make_divisor(other.counts)
        between = self.counts * other.counts / _make_divisor(counts) * delta * delta
        sum_squares = self.sum_squares + other.sum_squares + between
        return Moments(counts, self.total + other.total, sum_squares)

    @property
    def mean(self) -> Float[np.ndarray, "*entries"]:
        return self.total / np.where(self.counts > 0, self.counts, np.nan)

    @property
    def sd(self) -> Float[np.ndarray, "*entries"]:
        return np.sqrt(self.sum_squares / np.where(self.counts > 1, self.counts - 1, np.nan))

    @property
    def stderr(self) -> Float[np.ndarray, "*entries"]:
        return self.sd / np.sqrt(_make_divisor(self.counts))


def _make_divisor(count: Any) -> Any:
    return count + (count == 0)
