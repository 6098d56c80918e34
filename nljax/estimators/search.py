"""The loop that maximizes a likelihood, for any model and any optax optimiser.

With the gradient g and the information I, the scoring step is −I⁻¹g over the parameters with no
active bound. It ends when the Newton decrement gᵀI⁻¹g, twice the predicted decrease, vanishes.
"""

import functools
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from nljax._backend.interpreter import uneven_while_loop
from nljax.estimators.bounds import Box
from nljax.estimators.problem import Problem
from nljax.numerics.linear import invert_definite

MAX_STEPS = 200
"""For Fisher scoring, which as a rule needs 7 to 21."""

LOSS_TIE = 1e-5
"""Log-likelihoods this close count as equal: a hundred times what a converged search may miss."""

_DECREMENT = 1e-7
"""At this decrement the estimate is within 0.0003 standard errors of the maximum."""

_LOSS_RTOL = 1e-14
"""The relative noise of a loss: about 50 rounding errors."""

_WARMUP_STEPS = 2
"""μ is held for these first steps, since at a neutral start the data carry no information on it."""

_INITIAL_DAMPING, _DAMPING_INCREASE, _DAMPING_DECREASE = 1e-2, 3.0, 0.2
"""Marquardt's initial value, and its factors after a trial that raised the loss or did not."""

_MIN_RIDGE = 1e-10
"""Relative to each diagonal entry: enough to keep a singular information definite."""


class SearchSettings(NamedTuple):
    optimizer: optax.GradientTransformation
    """It works on the loss per attack. Besides `value`, `grad` and `value_fn` it may read
    `scoring_step`, the Fisher scoring step within the bounds."""
    max_steps: Any
    starts: Any
    learn_mu: bool
    damped: bool = False
    """Whether to use Levenberg-Marquardt damping, for a user-defined parameterization."""
    decrement: float = _DECREMENT


class SearchResult(NamedTuple):
    params: Float[Array, " P"]
    step: Float[Array, " P"]
    """The scoring step, which stays large if the search is diverging."""
    loss: Float[Array, ""]
    converged: Bool[Array, ""]
    singular: Bool[Array, ""]
    mu_variance: Float[Array, " G"]

    @classmethod
    def from_start(cls, start: Float[Array, " P"], box: Box) -> "SearchResult":
        false, loss = jnp.array(False), jnp.array(jnp.inf, float)
        return cls(start, jnp.zeros_like(start), loss, false, false, jnp.zeros(len(box.low)))


class _State(NamedTuple):
    result: SearchResult
    steps: Int[Array, ""]
    min_loss: Float[Array, ""]
    damping: Float[Array, ""]
    optimizer: Any


def compute_loss_resolution(loss: Float[Array, ""]) -> Float[Array, ""]:
    """The smallest difference from `loss` that exceeds rounding error."""
    return _LOSS_RTOL * loss


def compute_tie_tolerance(loss: Float[Array, ""]) -> Float[Array, ""]:
    return LOSS_TIE + compute_loss_resolution(loss)


def maximize_likelihood(
    problem: Problem, start: Float[Array, " P"], box: Box, settings: SearchSettings
) -> SearchResult:
    """Find a local maximum from `start`."""
    optimizer = optax.with_extra_args_support(settings.optimizer)
    warmup_steps = _WARMUP_STEPS if settings.learn_mu else 0
    start, attacks = box.clip(start), problem.counts.sum()
    attacks = jnp.where(attacks > 0, attacks, 1)  # A prior has a mode without any.

    def is_unfinished(state: _State) -> Array:
        # If the likelihood is NaN or 0 at the start, no step can be found.
        is_finite = (state.steps == 0) | (state.min_loss < jnp.inf)
        return ~state.result.converged & (state.steps < settings.max_steps) & is_finite

    def take_step(state: _State) -> _State:
        params = state.result.params
        loss, gradient, solve, information = problem.linearize(params)

        held = box.find_active(params, gradient) | (state.steps < warmup_steps)
        free = box.replace_mu(jnp.ones(len(params), bool), ~held)
        # A step along a curved valley leaves its floor. Holding μ makes the next one return to it.
        is_worse = loss > state.min_loss + _DECREMENT + compute_loss_resolution(state.min_loss)
        held |= is_worse

        if settings.learn_mu:
            solve_step = functools.partial(solve, -gradient)
            scoring, feasible = box.solve_within_bounds(params, held, solve_step)
            step = jnp.where(gradient @ feasible < 0, feasible, scoring.direction)
        else:
            scoring = solve(-gradient, held, jnp.zeros(len(held)))
            step = scoring.direction
        tolerance = _compute_tolerance(loss, attacks, settings.decrement)
        converged = abs(gradient @ scoring.direction) <= tolerance
        converged &= ~is_worse & (state.steps >= warmup_steps) & (loss < jnp.inf)
        proposal, damping = step, state.damping
        if settings.damped and information is not None:
            damping *= jnp.where(is_worse | jnp.isnan(loss), _DAMPING_INCREASE, _DAMPING_DECREASE)
            proposal = _compute_damped_step(information, gradient, damping)

        # optax's line searches require value_fn to accept every extra argument.
        def compute_value(trial: Float[Array, " P"], scoring_step: Any = None) -> Float[Array, ""]:
            return problem.compute_loss(box.clip(jnp.where(free, trial, params))) / attacks

        grad = jnp.where(free, gradient / attacks, 0)
        extra = {"value": loss / attacks, "grad": grad, "value_fn": compute_value}
        update, optimizer_state = optimizer.update(
            grad, state.optimizer, params, scoring_step=proposal, **extra
        )
        is_last = converged | (state.steps + 1 >= settings.max_steps)
        trial = jnp.where(is_last, params, box.clip(params + jnp.asarray(update)))
        result = SearchResult(trial, step, loss, converged, scoring.singular, scoring.mu_variance)
        min_loss = jnp.fmin(loss, state.min_loss)
        return _State(result, state.steps + 1, min_loss, damping, optimizer_state)

    initial, damping = SearchResult.from_start(start, box), jnp.array(_INITIAL_DAMPING, float)
    state = _State(initial, jnp.array(0), initial.loss, damping, optimizer.init(start))
    return uneven_while_loop(is_unfinished, take_step, state).result


def check_maximum(
    problem: Problem, params: Float[Array, " P"], box: Box, settings: SearchSettings
) -> SearchResult:
    """Apply the Newton decrement's convergence test to `params` from another search."""
    loss, gradient, solve, _ = problem.linearize(params)
    held = box.find_active(params, gradient)
    step, singular, mu_variance = solve(-gradient, held, jnp.zeros(len(held)))
    converged = abs(gradient @ step) <= settings.decrement + compute_loss_resolution(loss)
    return SearchResult(params, step, loss, converged & (loss < jnp.inf), singular, mu_variance)


def _compute_damped_step(
    information: Float[Array, "P P"], gradient: Float[Array, " P"], damping: Float[Array, ""]
) -> Float[Array, " P"]:
    """−(I + λ)⁻¹g, with λ a fraction of I's mean diagonal. It avoids nearly flat directions."""
    ridge = damping * information.diagonal().mean() + _MIN_RIDGE * information.diagonal()
    inverse, _ = invert_definite(information + jnp.diag(ridge), ridge > 0)
    return -inverse @ gradient


def _compute_tolerance(
    loss: Float[Array, ""], attacks: Float[Array, ""], decrement: float
) -> Float[Array, ""]:
    """The decrement at which to stop.

    For a loss near 0, as with exact probabilities, it is relative to the loss, down to the squared
    rounding errors of the probabilities (10⁻²⁵ per attack). For a huge loss, as with a poor fit to
    very many attacks, it is the loss's floating-point resolution.
    """
    relative = decrement * loss + 1e-18 * attacks
    return jnp.minimum(relative, decrement) + 1e-25 * attacks + compute_loss_resolution(loss)
