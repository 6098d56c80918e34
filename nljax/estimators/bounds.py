"""Bounds on γ, which the estimators keep as a box on μ = 1/γ."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from nljax import checks
from nljax.choice.nests import Nests

GAMMA_BOUNDS = (1, 100)
"""The default: γ ≥ 1 gives a random utility model, and γ ≤ 100 excludes perfect rationality."""

_BOUND_TOLERANCE = 1e-12
"""The maximum rounding error of a step onto a bound."""

SIMULTANEOUS_RATIO = 1 + 1e-9
"""Two μ whose step lengths to their bounds agree within this factor become active together."""

_MAX_SOLVES = 4
"""Iterations of the active-set method. A μ that is still infeasible afterwards is clipped."""


def check_gamma_bounds(gamma_bounds: Any) -> tuple[float, float] | None:
    if gamma_bounds is None:
        return None
    bounds = checks.check_positive("gamma_bounds", gamma_bounds)
    if not checks.is_concrete(bounds):
        raise ValueError("gamma_bounds cannot be traced; pass concrete numbers.")
    if bounds.shape != (2,) or bounds[0] >= bounds[1]:
        raise ValueError(
            f"gamma_bounds must be two increasing numbers, like (1, 100), but it is {gamma_bounds}."
        )
    return float(bounds[0]), float(bounds[1])


def compute_mu_bounds(gamma_bounds: Any) -> Float[np.ndarray, " 2"]:
    return np.array([-np.inf, np.inf]) if gamma_bounds is None else 1 / np.array(gamma_bounds)[::-1]


class Step(NamedTuple):
    direction: Float[Array, " P"]
    singular: Bool[Array, ""]
    """Whether the information is singular, so that `direction` is not unique."""
    mu_variance: Float[Array, " G"]


class _ActiveSet(NamedTuple):
    solve_count: Int[Array, ""]
    held: Bool[Array, " G"]
    first_step: Step
    last_direction: Float[Array, " P"]


class Box(NamedTuple):
    """Bounds on the G parameters μ that come last among P. Equal bounds fix a μ."""

    low: Float[Any, " G"]
    high: Float[Any, " G"]

    @classmethod
    def from_gamma(cls, nests: Nests, gamma: Float[Array, " G"] | None, mu_bounds: Any) -> "Box":
        """A known γ is fixed, and so is a singleton nest's."""
        if gamma is not None:
            return cls(1 / gamma, 1 / gamma)
        return cls(*(jnp.where(nests.lone, 1, bound) for bound in mu_bounds))

    @classmethod
    def build_empty(cls) -> "Box":
        return cls(jnp.zeros(0), jnp.zeros(0))

    @property
    def fixed(self) -> Bool[Any, " G"]:
        return self.low == self.high

    def get_mu(self, params: Float[Any, " P"]) -> Float[Any, " G"]:
        return params[len(params) - len(self.low) :]

    def replace_mu(self, params: Array, mu: Array) -> Array:
        return jnp.concatenate([params[: len(params) - len(mu)], mu])

    def clip(
        self, params: Float[Array, " P"], tolerance: float = _BOUND_TOLERANCE
    ) -> Float[Array, " P"]:
        """A μ within `tolerance` of a bound moves onto it."""
        mu = self.get_mu(params)
        mu = jnp.where(mu < self.low + tolerance, self.low, mu)
        return self.replace_mu(params, jnp.where(mu > self.high - tolerance, self.high, mu))

    def is_on_bound(self, params: Float[Any, " P"]) -> Bool[Any, " G"]:
        """Which μ are on a bound without being fixed."""
        mu = self.get_mu(params)
        return ((mu == self.low) | (mu == self.high)) & ~self.fixed

    def find_active(self, params: Array, gradient: Array) -> Bool[Array, " G"]:
        """Which μ are fixed, or on a bound beyond which the loss decreases."""
        mu, slope = self.get_mu(params), self.get_mu(gradient)
        return self.fixed | ((mu <= self.low) & (slope >= 0)) | ((mu >= self.high) & (slope <= 0))

    def _clip_step(
        self, mu: Float[Array, " G"], step: Float[Array, " G"], held: Bool[Array, " G"]
    ) -> tuple[Float[Array, " G"], Float[Array, " G"]]:
        """`step` clipped to the box, and its feasible fraction for each free μ that it clips."""
        clipped = jnp.clip(step, self.low - mu, self.high - mu)
        return clipped, jnp.where(held | (clipped == step), jnp.inf, clipped / step)

    def solve_within_bounds(
        self, params: Float[Array, " P"], held: Bool[Array, " G"], solve: Callable[..., Step]
    ) -> tuple[Step, Float[Array, " P"]]:
        """The step `solve(held, held_step)`, and a feasible direction by the active-set method.

        A μ that would leave the box is held at its bound, and the others are solved for again.
        """
        mu = self.get_mu(params)

        def is_unfinished(state: _ActiveSet) -> Array:
            _, ratio = self._clip_step(mu, self.get_mu(state.last_direction), state.held)
            is_infeasible = (ratio <= 1).any()
            return (state.solve_count == 0) | ((state.solve_count < _MAX_SOLVES) & is_infeasible)

        def extend_active_set(state: _ActiveSet) -> _ActiveSet:
            clipped, ratio = self._clip_step(mu, self.get_mu(state.last_direction), state.held)
            # Holding the first μ to reach its bound often makes the others feasible.
            min_ratio = jnp.minimum(ratio.min() * SIMULTANEOUS_RATIO, 1)
            held = state.held | (ratio <= jnp.where(state.solve_count == 1, min_ratio, 1))
            step = solve(held, clipped)
            first_step = optax.tree.where(state.solve_count == 0, step, state.first_step)
            return _ActiveSet(state.solve_count + 1, held, first_step, step.direction)

        zero = Step(jnp.zeros_like(params), jnp.array(False), jnp.zeros_like(mu))
        initial = _ActiveSet(jnp.array(0), held, zero, zero.direction)
        final = lax.while_loop(is_unfinished, extend_active_set, initial)
        return final.first_step, final.last_direction
