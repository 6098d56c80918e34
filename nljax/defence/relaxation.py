"""An upper bound on one nest's part of the Lagrangian, over a cell of its log S.

A nest has y = exp(γu) for each target, S = Σy, V = S^μ and k = V/S. With the payoff r = penalty +
gain·x, threshold δ and budget price λ, its part is the maximum of H − λΣx, for H = k·Σy(r − δ).
For any multiplier η,

    H − λΣx = Σ_t [k·y_t·(r_t − δ − η) − λx_t] + ηV.

With k fixed the sum separates by target, into maxima φ_t(k, η). Both Σφ and V are convex in k. So
on a cell ℓ₁ ≤ log S ≤ ℓ₂, with T the tangent to V at the cell's middle,

    H − λΣx ≤ the larger, over the cell's two ends, of  Σφ_t(k, η) + max(ηV, ηT).

That is convex in η, and bisection finds its minimum. The code is vectorized over nests.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float

from nljax.choice.nests import Nests
from nljax.choice.probabilities import compute_choice

_MAX_ASINH, _MIN_BRACKET_WIDTH = 12.0, 1e-8
"""asinh η is bisected from ±12, where η is 10⁵ times the payoffs' span, down to this width."""

_END_SLOPE = 1e100
"""A placeholder for the slope in η at a bracket end that has not been evaluated."""

_ROUNDING_MARGIN = 1e-11
"""Added in the conservative direction to a difference that may suffer cancellation."""

_MIN_SLOPE = 1e-6
"""Limits are not tightened where |γw| is below this, since tightening divides by it."""


class Range(NamedTuple):
    low: Float[Array, " n"]
    high: Float[Array, " n"]


class CellBound(NamedTuple):
    value: Float[Array, " G"]
    maximizers: Float[Array, "2 N"]
    """On either side of the best η. Where they differ, the problem is not convex."""
    mixture: Float[Array, " N"]
    """The mixture of the two at which the slope in η vanishes."""


class _TargetMaximum(NamedTuple):
    coverage: Float[Array, " N"]
    phi: Float[Array, " N"]
    weight: Float[Array, " N"]
    """k·y."""


class _Trial(NamedTuple):
    """The bound at one η."""

    asinh_eta: Float[Array, " G"]
    slope: Float[Array, " G"]
    coverage: Float[Array, " N"]


class _Bisection(NamedTuple):
    min_bound: Float[Array, " G"]
    below: _Trial
    above: _Trial


class Relaxation(NamedTuple):
    """In units of the payoffs' span, with γu = slope·x + offset and r − δ = base + gain·x."""

    nests: Nests
    mu: Float[Array, " G"]
    slope: Float[Array, " N"]
    offset: Float[Array, " N"]
    gain: Float[Array, " N"]
    base: Float[Array, " N"]
    limits: Range
    price: Float[Array, ""]

    def compute_ranges(self) -> tuple[Range, Range]:
        """The ranges of each γu, and of each log S."""
        ends = [self.slope * x + self.offset for x in self.limits]
        scaled = Range(jnp.minimum(*ends), jnp.maximum(*ends))
        return scaled, Range(*compute_choice(jnp.stack(scaled), self.mu, self.nests).inclusive)

    def tighten_limits(self, cell: Range) -> Range:
        """Restrict each target's coverage to what `cell` allows: y = S − the others' sum."""
        scaled, log_sum = self.compute_ranges()

        def solve_coverage(log_s: Array, log_y: Array, log_total: Array, margin: float) -> Array:
            """The coverage at `log_s`, if the others' sum is exp(log_total) − exp(log_y)."""
            log_s, log_total = self.nests.spread(log_s), self.nests.spread(log_total)
            others = (margin - jnp.expm1(log_y - log_total)) * jnp.exp(log_total - log_s)
            return (log_s + jnp.log(jnp.maximum(1 - others, 0)) - self.offset) / self.slope

        ends = (
            solve_coverage(cell.high, scaled.low, log_sum.low, -_ROUNDING_MARGIN),
            solve_coverage(cell.low, scaled.high, log_sum.high, _ROUNDING_MARGIN),
        )
        low, high = jnp.minimum(*ends).clip(*self.limits), jnp.maximum(*ends).clip(*self.limits)
        return optax.tree.where(jnp.abs(self.slope) < _MIN_SLOPE, self.limits, Range(low, high))

    def maximize_targets(self, log_k: Array, eta: Array, limits: Range) -> _TargetMaximum:
        """φ = the largest exp(slope·x + κ)·(p + gain·x) − λx, for κ = offset + log k, p = base − η.

        If the slope is 0 or more that is at an end. Otherwise its derivative vanishes where
        z = 1 + slope·(p/gain + x) solves z + log z = log(λ/gain) + 1 + slope·p/gain − κ.
        """
        kappa, p = self.offset + log_k, self.base - eta

        def evaluate_phi(x: Array) -> _TargetMaximum:
            weight = jnp.exp(self.slope * x + kappa)
            return _TargetMaximum(x, weight * (p + self.gain * x) - self.price * x, weight)

        log_price = jnp.log(self.price / self.gain + 1e-300)
        intercept = 1 + self.slope * p / self.gain
        z, log_z = _compute_wright_omega(log_price + intercept - kappa)
        # The two forms of slope·x are equal. Where z is large, the second would lose its digits.
        peak = jnp.where(z > 1, log_price - log_z - kappa, z - intercept) / self.slope
        candidates = (jnp.where(self.slope < 0, peak.clip(*limits), end) for end in limits)
        left, right = map(evaluate_phi, candidates)
        return optax.tree.where(left.phi >= right.phi, left, right)

    def bound_cell(self, cell: Range, slack: Float[Array, ""]) -> CellBound:
        """Minimize the bound over η to within `slack`. Every η gives a valid bound."""
        nests, mu, limits = self.nests, self.mu, self.tighten_limits(cell)
        ends, middle = jnp.stack(cell), (cell.low + cell.high) / 2
        log_k, v = nests.spread((mu - 1) * ends), jnp.exp(mu * ends)
        # T = V(middle)·(1 + μ·(exp((μ − 1)d) − 1)/(μ − 1)), at the distance d from the middle.
        exponent = (mu - 1) * (ends - middle)
        growth = jnp.where(exponent == 0, 1, jnp.expm1(exponent) / exponent) * (ends - middle)
        tangent = jnp.exp(mu * middle) * (1 + mu * growth)

        def select_trial(mask: Array, if_true: _Trial, if_false: _Trial) -> _Trial:
            masks = _Trial(mask, mask, nests.spread(mask))
            return jax.tree.map(jnp.where, masks, if_true, if_false)

        def bisect_eta(state: _Bisection) -> _Bisection:
            asinh_eta = (state.below.asinh_eta + state.above.asinh_eta) / 2
            eta = jnp.sinh(asinh_eta)
            maximize_ends = jax.vmap(self.maximize_targets, (0, None, None))
            best = maximize_ends(log_k, nests.spread(eta), limits)
            v_bound = jnp.where(eta >= 0, v, tangent)
            # A NaN from overflow must not count as a bound.
            value = jnp.nan_to_num(nests.sum(best.phi) + eta * v_bound, nan=jnp.inf, posinf=jnp.inf)
            slope = v_bound - nests.sum(best.weight)
            at_low, at_high = (_Trial(asinh_eta, slope[end], best.coverage[end]) for end in (0, 1))
            trial = select_trial(value[1] > value[0], at_high, at_low)
            return _Bisection(
                min_bound=jnp.minimum(state.min_bound, jnp.maximum(*value)),
                below=select_trial(trial.slope > 0, state.below, trial),
                above=select_trial(trial.slope > 0, trial, state.above),
            )

        def is_unconverged(state: _Bisection) -> Array:
            """A convex function falls by at most the bracket times the slope at either end."""
            _, below, above = state
            width = above.asinh_eta - below.asinh_eta
            eta_width = width * jnp.cosh((below.asinh_eta + above.asinh_eta) / 2)
            max_decrease = eta_width * jnp.minimum(abs(below.slope), abs(above.slope))
            return ((width > _MIN_BRACKET_WIDTH) & ~(max_decrease < slack)).any()

        ones = jnp.ones(nests.count)
        trials = (_Trial(s * _MAX_ASINH * ones, s * _END_SLOPE * ones, limits.low) for s in (-1, 1))
        initial = _Bisection(jnp.inf * ones, *trials)
        min_bound, below, above = lax.while_loop(is_unconverged, bisect_eta, initial)
        fraction = nests.spread(jnp.nan_to_num(above.slope / (above.slope - below.slope), nan=0.5))
        mixture = fraction * below.coverage + (1 - fraction) * above.coverage
        return CellBound(min_bound, jnp.stack([below.coverage, above.coverage]), mixture)


def _compute_wright_omega(a: Float[Array, "..."]) -> tuple[Array, Array]:
    """The z with z + log z = a, and its logarithm, by three of Newton's steps.

    They start from exp(a) far to the left, a − log a to the right, and a logistic curve between.
    `a` is clipped at −600, below which z is negligible and would underflow.
    """

    def take_newton_step(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        z, log_z = state
        z = z / (1 + z) * (1 + a - log_z)
        return z, jnp.log(z)

    a = jnp.maximum(a, -600)
    z = jnp.where(a > 1, a - jnp.log(jnp.maximum(a, 1)), 1 / (1 + jnp.exp(1 - a) / 2.5))
    z = jnp.where(a < -2, jnp.exp(a), z)
    return lax.fori_loop(0, 3, take_newton_step, (z, jnp.log(z)))
