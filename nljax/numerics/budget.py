"""Coverages within a budget and per-target limits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from nljax import checks
from nljax._backend.device import is_cpu

_BISECTION_STEPS = 52
"""One for each mantissa bit of a float64."""

_MAX_GPU_BREAKPOINTS = 512
"""A GPU evaluates this many prices at once in less time than it takes to launch the bisection."""

SpendFunction = Callable[[Array], Array]
"""Maps prices (Lagrange multipliers) to the total coverage at each. It is non-increasing."""


def bisect_price(spend: SpendFunction, limit: Any, low: Array, high: Array) -> tuple[Array, Array]:
    """Narrow the bracket (low, high) of prices, keeping spend(low) > limit ≥ spend(high)."""

    def halve_bracket(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = bracket
        middle = (low + high) / 2
        is_over = spend(middle) > limit
        return jnp.where(is_over, middle, low), jnp.where(is_over, high, middle)

    return lax.fori_loop(0, _BISECTION_STEPS, halve_bracket, (low, high))


class Limits(NamedTuple):
    """low ≤ coverage ≤ high and Σ coverage ≤ budget."""

    low: Any
    high: Any
    budget: Any

    @classmethod
    def from_arguments(cls, budget: Any, lower: Any, upper: Any, targets: int) -> "Limits":
        budget = checks.check_finite("budget", budget)
        checks.require_entries("budget", budget, lambda b: b >= 0, "0 or more")
        low, high = _check_limit("lower", lower, targets), _check_limit("upper", upper, targets)
        if checks.is_concrete(low, high, budget):
            checks.require_entries("lower", low, lambda x: x <= high, "at most upper")
            rule = f"at least {low.sum():g}, the sum of the lower limits"
            checks.require_entries("budget", budget, lambda b: b >= low.sum() * (1 - 1e-12), rule)
        return cls(low, high, budget)

    @property
    def min_coverage(self) -> Float[np.ndarray, " N"]:
        """Each target's minimum coverage."""
        return np.asarray(self.low)

    def project_coverage(
        self, x: Float[Array, " N"], scale: Float[Array, " N"] | float = 1.0
    ) -> tuple[Float[Array, " N"], Float[Array, ""]]:
        """clip(x − price·scale) at the smallest price ≥ 0 that meets the budget, and that price.

        This is the nearest feasible coverage to x, in the metric Σ dx²/scale.
        """

        def sum_coverage(price: Array) -> Array:
            return jnp.clip(x - price[..., None] * scale, self.low, self.high).sum(-1)

        # At these prices a target leaves its upper limit, or reaches its lower one.
        breakpoints = jnp.maximum(jnp.append((x - self.high) / scale, (x - self.low) / scale), 0)
        is_over = sum_coverage(jnp.zeros(())) > self.budget
        if len(breakpoints) <= (_BISECTION_STEPS if is_cpu() else _MAX_GPU_BREAKPOINTS):
            price = _interpolate_price(sum_coverage, self.budget, breakpoints)
        else:
            _, price = bisect_price(sum_coverage, self.budget, jnp.zeros(()), breakpoints.max())
        price = jnp.where(is_over, price, 0)
        return self._shrink_to_budget(jnp.clip(x - price * scale, self.low, self.high)), price

    def _shrink_to_budget(self, coverage: Float[Array, " N"]) -> Float[Array, " N"]:
        """Shrink toward `low` if cancellation in x − price·scale left the sum over the budget."""
        spent, spare = (coverage - self.low).sum(), jnp.maximum(self.budget - self.low.sum(), 0)
        is_over = spent > spare
        return jnp.where(is_over, self.low + (coverage - self.low) * (spare / spent), coverage)


def _check_limit(name: str, value: Any, target_count: int) -> checks.Checked:
    limit = checks.broadcast_vector(name, checks.check_finite(name, value), target_count, "target")
    checks.require_entries(name, limit, lambda x: (x >= 0) & (x <= 1), "between 0 and 1")
    return limit


def _interpolate_price(spend: SpendFunction, budget: Any, breakpoints: Array) -> Float[Array, ""]:
    """`spend` is linear between breakpoints, so evaluating them all gives the exact price."""
    prices = jnp.append(breakpoints, 0)
    sums = spend(prices)
    over = sums > budget
    low, sum_at_low = jnp.where(over, prices, 0).max(), jnp.where(over, sums, jnp.inf).min()
    high = jnp.where(over, prices.max(), prices).min()
    sum_at_high = jnp.where(over, -jnp.inf, sums).max()
    fraction = jnp.where(over.all(), 1, (sum_at_low - budget) / (sum_at_low - sum_at_high))
    return low + fraction * (high - low)
