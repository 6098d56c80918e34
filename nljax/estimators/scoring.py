"""Fisher scoring as an optax transformation."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int

from nljax.estimators.search import compute_loss_resolution

_MAX_RELAXED_STEPS = 2
"""For the watchdog: one step to return to the floor of a curved valley, and one along it."""

_ARMIJO = 1e-3
"""The fraction of the predicted decrease that a trial must achieve, as usual for Newton steps."""

_LOSS_RTOL = 1e-10
"""A smaller relative increase of the loss may be rounding error."""

# The usual safeguards on interpolation: the range of the ratio of successive step sizes.
_ACCEPT_RANGE, _REJECT_RANGE = (0.5, 4), (0.2, 0.5)


class ScoringState(NamedTuple):
    """The best point so far, and the line search along its scoring step."""

    params: Float[Array, " P"]
    value: Float[Array, ""]
    step: Float[Array, " P"]
    slope: Float[Array, ""]
    """The loss's derivative along the step."""
    step_size: Float[Array, ""]
    """The fraction of `step` in the current trial."""
    relaxed_steps: Int[Array, ""]


def fisher_scoring() -> optax.GradientTransformationExtraArgs:
    """Take the step information⁻¹ × score, shortened where the loss curves more than that.

    The line search is spread over calls, one trial each, so that in a batch no run waits for
    another's. A trial that raises the loss may take two more steps before it is abandoned, which
    is Chamberlain's watchdog: the likelihood has narrow, curved valleys, in which a monotone
    search is slow. `mle` supplies the extra arguments `value` and `scoring_step`.
    """
    return optax.GradientTransformationExtraArgs(_init_state, _compute_update)


def _init_state(params: Any) -> ScoringState:
    zero = jnp.zeros(())
    return ScoringState(params, zero + jnp.inf, 0 * params, zero, zero + 1, jnp.zeros((), int))


def _compute_update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
    value, step = extra["value"], extra["scoring_step"]
    predicted_change = state.step_size * state.slope
    is_accepted = value <= state.value * (1 + _LOSS_RTOL) + _ARMIJO * predicted_change
    is_relaxed = ~is_accepted & (state.relaxed_steps < _MAX_RELAXED_STEPS) & jnp.isfinite(value)

    # The minimum of the parabola through both points, relative to the current step size.
    # Curvature that is only rounding noise must not shorten the next step.
    curvature = value - state.value - predicted_change
    is_noise = curvature <= compute_loss_resolution(value)
    factor = jnp.where(is_noise, jnp.inf, jnp.nan_to_num(-predicted_change / (2 * curvature)))
    on_accept = ScoringState(
        params=params,
        value=value,
        step=step,
        slope=(updates * step).sum(),
        step_size=jnp.minimum(state.step_size * jnp.clip(factor, *_ACCEPT_RANGE), 1),
        relaxed_steps=jnp.zeros_like(state.relaxed_steps),
    )
    on_reject = state._replace(
        step_size=state.step_size * jnp.where(is_relaxed, 1, jnp.clip(factor, *_REJECT_RANGE)),
        relaxed_steps=jnp.where(is_relaxed, state.relaxed_steps + 1, 0),
    )
    state = optax.tree.where(is_accepted, on_accept, on_reject)
    trial = state.params + state.step_size * state.step
    return jnp.where(is_relaxed, step, trial - params), state


SCORING = fisher_scoring()
