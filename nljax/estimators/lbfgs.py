"""The first-order baseline: `jax.grad` of the log-likelihood and `optax.lbfgs`, from one start.

L-BFGS takes no bounds, so it searches over an angle θ for each μ = 1/γ, with

    μ = low + (high − low)·(1 + sin θ)/2.

A bound is then an ordinary stationary point, which a logistic map would move to infinity.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from nljax._backend.interpreter import uneven_while_loop
from nljax.estimators.bounds import Box
from nljax.estimators.problem import Problem
from nljax.estimators.search import (
    SearchResult,
    SearchSettings,
    check_maximum,
    compute_loss_resolution,
)

_MIN_GAIN = 1e-5
"""A step has stalled if the loss decreases by less than this fraction of the `decrement` setting.
In a narrow valley L-BFGS gains far less in one step than the remaining decrease."""

_MAX_STALLED_STEPS = 3
"""Consecutive ones. A single stalled step also occurs while the curvature estimate adapts."""

_SNAP_DISTANCE = 1e-9
"""At a bound θ converges to within 10⁻⁵, and μ's distance from the bound is about its square."""


class _State(NamedTuple):
    unconstrained: Float[Array, " P"]
    optimizer: Any
    loss: Float[Array, ""]
    steps: Int[Array, ""]
    stalled_steps: Int[Array, ""]


def run_lbfgs(
    problem: Problem, box: Box, settings: SearchSettings, start: None, is_valid: Bool[Array, ""]
) -> SearchResult:
    """Start at the centre of `box`. The Fisher information only checks the end point."""
    optimizer, attacks = optax.lbfgs(), problem.counts.sum()
    is_bounded = box.low > -jnp.inf
    low, high = jnp.where(is_bounded, box.low, 0), jnp.where(is_bounded, box.high, 1)

    def constrain_params(unconstrained: Float[Array, " P"]) -> Float[Array, " P"]:
        angle = box.get_mu(unconstrained)
        position = jnp.where(is_bounded, jnp.sin(angle), angle)
        return box.replace_mu(unconstrained, low + (high - low) * (1 + position) / 2)

    def compute_loss(unconstrained: Float[Array, " P"]) -> Float[Array, ""]:
        return problem.compute_loss(constrain_params(unconstrained)) / attacks

    def is_unfinished(state: _State) -> Array:
        is_gaining = state.stalled_steps < _MAX_STALLED_STEPS
        return is_valid & is_gaining & (state.steps < settings.max_steps)

    def take_step(state: _State) -> _State:
        params = state.unconstrained
        value, grad = optax.value_and_grad_from_state(compute_loss)(params, state=state.optimizer)
        update, optimizer_state = optimizer.update(
            grad, state.optimizer, params, value=value, grad=grad, value_fn=compute_loss
        )
        loss = jnp.asarray(value * attacks)
        min_gain = _MIN_GAIN * settings.decrement + compute_loss_resolution(loss)
        stalled_steps = jnp.where(state.loss - loss > min_gain, 0, state.stalled_steps + 1)
        params += jnp.asarray(update)
        return _State(params, optimizer_state, loss, state.steps + 1, stalled_steps)

    initial, zero = problem.get_start(jnp.zeros_like(low)), jnp.array(0)
    state = _State(initial, optimizer.init(initial), jnp.array(jnp.inf, float), zero, zero)
    params = constrain_params(uneven_while_loop(is_unfinished, take_step, state).unconstrained)
    return check_maximum(problem, box.clip(params, _SNAP_DISTANCE), box, settings)
