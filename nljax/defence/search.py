"""Maximize the defender's utility from several starts. These functions are pure and vectorized.

The defender's utility is F(x) = Σ D_t(x)·(penalty_t + gain_t·x_t), with gain = reward − penalty.
It is maximized by projected gradient ascent,

    x ← clip(x + length·(∇F − λ)/h),      h_t = |∂log D_t/∂x_t|·(gain_t·D_t + λ),

where λ ≥ 0 is the price that meets the budget. h is roughly F's curvature: unscaled steps stall
when the targets' probabilities differ widely. The length is Barzilai and Borwein's.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from nljax._backend.batching import map_runs
from nljax._backend.compilation import cached_jit
from nljax._backend.device import choose_chunk_width
from nljax._backend.interpreter import uneven_while_loop
from nljax.choice.attacker import Attacker
from nljax.choice.model import NestedLogit, is_nested_logit
from nljax.defence.payoffs import Payoffs
from nljax.defence.prevention import LogitWithPrevention
from nljax.numerics.groups import GroupLimits
from nljax.numerics.implicit import (
    Minimum,
    attach_implicit_derivative,
    evaluate_minimum,
    stop_gradients,
)

DEFAULT_START_COUNT = 8

_MAX_STEPS = 300
"""An ascent usually needs 20 to 60."""

# Relative to the payoffs' span: a step's minimum predicted gain, and the rounding error of F.
_TOLERANCE, _ROUNDING = 1e-13, 1e-15

# Floors that keep h from vanishing: on the sensitivity |∂log D/∂x|, on the gain relative to the
# span, and on h relative to its largest entry.
_MIN_SENSITIVITY, _MIN_GAIN, _MIN_CURVATURE = 0.3, 1e-2, 1e-9

_DEFAULT_SENSITIVITY = 3.0
"""For a custom attacker. The step length soon corrects its scale."""

_LENGTH_RANGE, _GROWTH = (1e-3, 1e3), 4
"""The range of step lengths, and the factor after a rejected step or where F is not concave."""

_PASSES_PER_START = 2**8
"""Passes over the arguments: about 30 steps, each of which also tries several prices."""

_MARGIN = 1e-12
"""The gradient is evaluated this far inside the limits, since it may be infinite on them."""

_PROBE_BELOW, _PROBE_STEP = 1e-2, 1e-7
"""A custom attacker's curvature is measured by a finite difference where x is below the first,
since that of √x is λ/2x, over 15 times the default there. The step is near √(machine epsilon)."""


class Point(NamedTuple):
    coverage: Float[Array, "*batch N"]
    value: Float[Array, "*batch"]
    price: Float[Array, "*batch"]
    """The Lagrange multiplier of the budget."""


class _Derivatives(NamedTuple):
    gradient: Float[Array, " N"]
    expected_gain: Float[Array, " N"]
    """gain·D."""
    min_curvature: Float[Array, " N"] | None
    """A measured lower bound on h, for a custom attacker."""


class Game(eqx.Module):
    """The defender's mean utility against M attackers, whose arrays all start with that axis."""

    attackers: Attacker
    payoffs: Payoffs

    @classmethod
    def from_single(cls, attacker: Attacker, payoffs: Payoffs) -> "Game":
        return cls(jax.tree.map(lambda leaf: leaf[None], attacker), payoffs)

    def _compute_probs(self, coverage: Float[Array, " N"]) -> Float[Array, " N"]:
        """NaN if an attacker has some γ ≤ 0. With prevention they sum to the volume of attacks."""
        models = self.attackers
        if is_nested_logit(models):
            gamma = jnp.where(models.gamma > 0, models.gamma, jnp.nan)
            gamma = jnp.where(models.nests.lone, 1, gamma)
            models = NestedLogit.build_unchecked(models.w, models.c, gamma, models.nests)
        axes = eqx.if_array(0), None
        probs = eqx.filter_vmap(type(models).probs, in_axes=axes)(models, coverage)
        if isinstance(self.attackers, LogitWithPrevention):
            probs *= self.attackers.compute_volume(coverage)[:, None]
        return probs.mean(0)

    def compute_value(self, coverage: Float[Array, " N"]) -> Float[Array, ""]:
        return self._compute_value_and_probs(coverage)[0]

    def _compute_value_and_probs(self, coverage: Float[Array, " N"]) -> tuple[Array, Array]:
        reward, penalty, _ = self.payoffs
        probs = self._compute_probs(coverage)
        return (probs * (penalty + (reward - penalty) * coverage)).sum(), probs

    def evaluate_point(self, coverage: Float[Array, " N"]) -> tuple[Float[Array, ""], _Derivatives]:
        (reward, penalty, limits), is_smooth = self.payoffs, is_nested_logit(self.attackers)
        interior = coverage
        if not is_smooth:
            clipped = coverage.clip(limits.low + _MARGIN, limits.high - _MARGIN)
            clipped = clipped.clip(_MARGIN, 1 - _MARGIN)
            # The derivative of clip on a bound is 0 or 1/2, which would scale the Hessian.
            interior = lax.stop_gradient(clipped) + (coverage - lax.stop_gradient(coverage))
        value_and_grad = jax.value_and_grad(self._compute_value_and_probs, has_aux=True)
        (value, probs), gradient = value_and_grad(interior)
        expected_gain = probs * jnp.maximum(reward - penalty, _MIN_GAIN * self.payoffs.span)
        if is_smooth:
            return value, _Derivatives(gradient, expected_gain, None)
        probed = (coverage > limits.low + _MARGIN) & (coverage < _PROBE_BELOW)
        difference = jax.grad(self.compute_value)(interior + probed * _PROBE_STEP) - gradient
        min_curvature = jnp.where(probed, jnp.fmax(-difference / _PROBE_STEP, 0), 0)
        return self.compute_value(coverage), _Derivatives(gradient, expected_gain, min_curvature)

    def estimate_curvature(self, derivatives: _Derivatives, price: Array) -> Float[Array, " N"]:
        sensitivity, models = _DEFAULT_SENSITIVITY, self.attackers
        if is_nested_logit(models):
            sensitivity = jnp.abs(models.nests.spread(models.gamma) * models.w).mean(0)
        curvature = jnp.maximum(sensitivity, _MIN_SENSITIVITY) * (derivatives.expected_gain + price)
        curvature = jnp.maximum(curvature, _MIN_CURVATURE * curvature.max())
        if derivatives.min_curvature is None:
            return curvature
        return jnp.maximum(curvature, derivatives.min_curvature)


class _State(NamedTuple):
    steps: Int[Array, ""]
    improving: Bool[Array, ""]
    length: Float[Array, ""]
    best: Point
    derivatives: _Derivatives


def _run_ascent(game: Game, start: Float[Array, " N"]) -> Point:
    limits, span = game.payoffs.limits, game.payoffs.span

    def take_step(state: _State) -> _State:
        current, gradient = state.best, state.derivatives.gradient
        curvature = game.estimate_curvature(state.derivatives, current.price)
        step_size = state.length / curvature
        coverage, price = limits.project_coverage(
            current.coverage + step_size * gradient, step_size
        )
        value, derivatives = game.evaluate_point(coverage)

        # Barzilai and Borwein's length sᵀhs/sᵀy, for the step s and the gradient's decrease y.
        s = coverage - current.coverage
        s_dot_y = ((gradient - derivatives.gradient) * s).sum()
        secant = jnp.where(s_dot_y > 0, (curvature * s**2).sum() / s_dot_y, _GROWTH * state.length)
        improving = (gradient * s).sum() > _TOLERANCE * span
        steps, point = state.steps + 1, Point(coverage, value, price)
        accepted = _State(steps, improving, secant.clip(*_LENGTH_RANGE), point, derivatives)
        rejected = _State(steps, improving, state.length / _GROWTH, current, state.derivatives)
        return optax.tree.where(value >= current.value - _ROUNDING * span, accepted, rejected)

    coverage, _ = limits.project_coverage(start)
    value, derivatives = game.evaluate_point(coverage)
    point = Point(coverage, value, jnp.zeros(()))
    state = _State(jnp.array(0), jnp.array(True), jnp.ones(()), point, derivatives)
    return uneven_while_loop(lambda s: s.improving & (s.steps < _MAX_STEPS), take_step, state).best


def _select_best(points: Point) -> Point:
    """Reduce the last batch axis."""
    best = jnp.nan_to_num(points.value, nan=-jnp.inf).argmax(-1, keepdims=True)
    value, price = (jnp.take_along_axis(x, best, -1)[..., 0] for x in (points.value, points.price))
    coverage = jnp.take_along_axis(points.coverage, best[..., None], -2)[..., 0, :]
    return Point(coverage, value, price)


@cached_jit(_PASSES_PER_START * DEFAULT_START_COUNT)
def maximize_from_starts(game: Game, starts: Float[Array | np.ndarray, "S N"]) -> Point:
    return _select_best(map_runs(_run_ascent, game, starts, 1, len(starts), starts.shape[1]))


def _build_start_points(target_count: int, count: int) -> Float[Array, "S N"]:
    """Uniform coverage, zero coverage, then random ones whose scale doubles in cycles of six."""
    uniform = jax.random.uniform(jax.random.key(0), (count, target_count))
    return (uniform * 2.0 ** (np.arange(count)[:, None] % 6)).at[0].set(1).at[1:2].set(0)


@cached_jit(lambda attackers, payoffs, starts=DEFAULT_START_COUNT: _PASSES_PER_START * starts)
def search_coverage(
    attackers: Attacker, payoffs: Payoffs, starts: int = DEFAULT_START_COUNT
) -> Point:
    """Each game's best point. The attackers' arrays start with the axes (*batch, M).

    The budget has the batch's axes, any of which may have length 1 in either.
    """
    budget, target_count = payoffs.limits.budget, len(payoffs.reward)
    games, payoffs, rank = (attackers, budget), payoffs.with_limits(budget=None), budget.ndim
    arrays, static = eqx.partition(games, eqx.is_array)
    cells = target_count * max(math.prod(x.shape[rank:][:1]) for x in jax.tree.leaves(arrays))
    width = max(choose_chunk_width(cells), DEFAULT_START_COUNT)

    # Each pair of a game and a start is a separate run.
    expanded = eqx.combine(jax.tree.map(lambda x: jnp.expand_dims(x, rank), arrays), static)
    start_points = jnp.expand_dims(_build_start_points(target_count, starts), range(rank))
    shared, runs = stop_gradients((payoffs, (expanded, start_points)))
    best = _select_best(map_runs(_maximize_run, shared, runs, rank + 1, width, cells))
    return map_runs(_attach_derivatives, payoffs, (games, best), rank, width, cells)


def _maximize_run(payoffs: Payoffs, run: tuple[tuple[Attacker, Array], Array]) -> Point:
    (attackers, budget), start = run
    return _run_ascent(Game(attackers, payoffs.with_limits(budget=budget)), start)


def _attach_derivatives(payoffs: Payoffs, run: tuple[tuple[Attacker, Array], Point]) -> Point:
    """Return the same point, with the implicit derivatives of an optimum."""
    (attackers, budget), optimum = run
    game = Game(attackers, payoffs.with_limits(budget=budget))
    problem = _CoverageOptimum(game, optimum)
    loss = evaluate_minimum(problem, optimum.coverage, objective=_CoverageOptimum.compute_loss)
    return Point(attach_implicit_derivative(problem, optimum.coverage), -loss, optimum.price)


class _CoverageOptimum(Minimum):
    game: Game
    optimum: Point

    def compute_loss(self, x: Float[Array, " N"]) -> Float[Array, ""]:
        return -self.game.compute_value(x)

    def compute_gradient(self, x: Float[Array, " N"]) -> Float[Array, " N"]:
        return -self.game.evaluate_point(x)[1].gradient

    def project_onto_constraints(self, x: Float[Array, " N"]) -> Float[Array, " N"]:
        """Fix the targets on a limit; if the budget binds, the free targets share the remainder."""
        limits, (optimum, _, price) = self.game.payoffs.limits, self.optimum
        gradient = -stop_gradients(self).compute_gradient(lax.stop_gradient(optimum))
        at_low, at_high = optimum <= limits.low + _MARGIN, optimum >= limits.high - _MARGIN
        at_low &= ~at_high | (gradient <= price)  # If lower = upper, this selects the active one.
        coverage = jnp.select([at_low, at_high], [limits.low, limits.high], x)
        free, can_increase = ~(at_low | at_high), ~at_high
        if isinstance(limits, GroupLimits):
            coverage, free = limits.apply_active_limits(coverage, optimum, free)
            can_increase &= limits.is_below_upper(optimum)
        # With no free target, as at budget = 0, extra budget goes to the steepest that can take it.
        steepest = jnp.arange(len(coverage)) == jnp.where(can_increase, gradient, -jnp.inf).argmax()
        shares = jnp.where(free.any(), free, steepest & can_increase) & (price > 0)
        return coverage + shares * (limits.budget - coverage.sum()) / jnp.maximum(shares.sum(), 1)

    def build_preconditioner(self, x: Float[Array, " N"]) -> Callable[[Array], Array]:
        _, derivatives = self.game.evaluate_point(x)
        curvature = self.game.estimate_curvature(derivatives, self.optimum.price)
        return lambda rhs: rhs / curvature
