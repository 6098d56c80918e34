"""The exact binomial quantile, at a cost that does not grow with the number of trials.

An expansion in 1/√(npq) decides nearly every draw. Draws of small variance, and the few that
land within the expansion's error of an integer, are decided by summing probabilities.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from nljax._backend.device import is_cpu, materialize_on_cpu
from nljax._backend.interpreter import mark_elementwise
from nljax._backend.special import normal_quantile

SMALL_VARIANCE = 8.0
"""The expansion's error bound is tested from this variance up."""

_UNDECIDED = -1.0

_DRAWS_PER_GROUP = 4096
"""Groups are resolved in parallel. One of this size seldom has more than a few undecided draws."""

_TERMS_PER_ITERATION = 8
"""As many as a draw of small variance usually needs."""

# Summing over 10 standard deviations each way, and 15 more counts for the skew, misses under 10⁻²⁰.
_TAIL_STDS, _SKEW_MARGIN = 10, 15


@mark_elementwise
def compute_quantile(
    u: Float[Array, "*#shape"], trials: Float[Array, "*#shape"], p: Float[Array, "..."]
) -> Float[Array, "*shape"]:
    """The smallest k with P(Binomial(trials, p) ≤ k) ≥ u, for p ≤ ½."""
    u, trials, _ = jnp.broadcast_arrays(u, trials, p)
    integer, remainder, error = expand_quantile(materialize_on_cpu(normal_quantile(u)), trials, p)
    is_small = trials * (p * (1 - p)) < SMALL_VARIANCE
    undecided = is_small | (jnp.abs(remainder - jnp.floor(remainder) - 0.5) > 0.5 - error)
    draws = jnp.where(undecided, _UNDECIDED, integer + jnp.floor(remainder))
    draws = lax.cond(
        is_small.any(),
        lambda: jnp.where(is_small, _sum_from_zero(u, trials, p, is_small), draws),
        lambda: draws,
    )
    return _resolve_undecided(draws, u, trials, p)


def expand_quantile(
    z: Float[Array, "*shape"], trials: Float[Array, "*shape"], p: Float[Array, "..."]
) -> tuple[Float[Array, "*shape"], Float[Array, "*shape"], Float[Array, "*shape"]]:
    """The continuous quantile at Φ(z), as an integer plus a remainder, and its error bound.

    This is the Cornish–Fisher series with Sheppard's corrections, to order 1/s³. The bound
    is empirical, and tested at every step of the distribution function.
    """
    v, skew, z2 = p * (1 - p), 1 - 2 * p, z * z
    std = jnp.sqrt(trials * v)
    # The terms in 1, 1/s, 1/s² and 1/s³. What depends on p alone is computed once for all runs.
    by_z = (2684 - 5416 * v - 1732 * v**2) / 155520
    by_z3 = (-548 + 1612 * v + 1024 * v**2) / 155520
    by_z5 = (-207 + 468 * v + 36 * v**2) / 155520
    zeroth = 0.5 + skew / 6 * (z2 - 1)
    first = z * ((14 * v - 2) / 72 - (1 + 2 * v) / 72 * z2)
    second = skew * (2 + v) / 1620 * ((3 * z2 + 7) * z2 - 16)
    third = z * ((by_z5 * z2 + by_z3) * z2 + by_z)
    mean, inverse_std = trials * p, 1 / std
    integer = jnp.floor(mean)  # Separate, since 10¹² leaves only four digits for a fraction.
    correction = zeroth + inverse_std * (first + inverse_std * (second + inverse_std * third))
    remainder = mean - integer + std * z + correction
    return integer, remainder, (0.02 + z2**3 / 400) * inverse_std**4


def _compute_pmf_ratio(k: Array, trials: Array, odds: Array) -> Array:
    """P(k + 1) / P(k), and 0 for k ≥ trials."""
    return jnp.maximum(trials - k, 0) * (odds / (k + 1))


class _CdfState(NamedTuple):
    k: Float[Array, ""]
    pmf: Float[Array, "..."]
    """P(k)."""
    residual: Float[Array, "..."]
    """u − P(X < k)."""
    draws: Float[Array, "..."]


def _sum_from_zero(u: Array, trials: Array, p: Array, mask: Bool[Array, "..."]) -> Array:
    """Quantiles of small mean, all lanes at once."""
    odds = p / (1 - p)

    def add_terms(state: _CdfState) -> _CdfState:
        k, pmf, residual, draws = state
        for step in range(_TERMS_PER_ITERATION):
            residual -= pmf
            pmf *= _compute_pmf_ratio(k + step, trials, odds)
            # Rounding can leave a residual larger than the whole remaining tail.
            draws += (residual > 0) & (pmf > 2**-56 * u)
        return _CdfState(k + _TERMS_PER_ITERATION, pmf, residual, draws)

    first = jnp.where(mask, jnp.exp(trials * jnp.log1p(-p)), 0)
    start = _CdfState(jnp.zeros(()), first, u, jnp.zeros_like(u))
    return lax.while_loop(lambda s: ((s.pmf > 0) & (s.residual > 0)).any(), add_terms, start).draws


def _resolve_undecided(draws: Array, u: Array, trials: Array, p: Array) -> Array:
    """Each iteration computes one undecided draw from each group of lanes exactly."""
    shape, size = draws.shape, draws.size
    groups = 1 << (size // _DRAWS_PER_GROUP).bit_length()
    padding = -size % groups
    indices = jnp.arange(size + padding, dtype=jnp.int32).reshape(groups, -1)

    def resolve_one_per_group(draws: Array) -> Array:
        undecided = jnp.pad(draws.ravel() == _UNDECIDED, (0, padding)).reshape(groups, -1)
        selected = jnp.where(undecided, indices, -1).max(1)
        index = jnp.unravel_index(jnp.maximum(selected, 0), shape)
        selected_trials = jnp.where(selected >= 0, trials[index], 0)
        exact = _sum_from_tail(u[index], selected_trials, jnp.broadcast_to(p, shape)[index])
        return draws.at[index].max(jnp.where(selected >= 0, exact, _UNDECIDED))

    return lax.while_loop(lambda draws: (draws == _UNDECIDED).any(), resolve_one_per_group, draws)


class _TailState(NamedTuple):
    k: Float[Array, " n"]
    weight: Float[Array, " n"]
    """P(k), up to a factor."""
    total: Float[Array, " n"]


def _sum_from_tail(u: Array, trials: Array, p: Array) -> Array:
    """Quantiles of any mean. Weights are normalised by their sum, so none needs a factorial."""
    odds, radius = p / (1 - p), _TAIL_STDS * jnp.sqrt(trials * p * (1 - p))
    first = jnp.maximum(jnp.floor(trials * p - radius), 0)
    last = jnp.minimum(trials * p + radius + _SKEW_MARGIN, trials)

    # A GPU synchronizes with the host at every iteration, and there may be thousands of terms.
    unroll_count = 1 if is_cpu() else 32

    def sum_until(threshold: Array | float) -> _TailState:
        def is_unfinished(state: _TailState) -> Array:
            return (state.total < threshold) & (state.k < last)

        def add_term(_: Array, state: _TailState) -> _TailState:
            k, weight, total = state
            weight *= jnp.where(is_unfinished(state), _compute_pmf_ratio(k, trials, odds), 0)
            return _TailState(k + is_unfinished(state), weight, total + weight)

        ones = jnp.ones_like(u)
        add_terms = functools.partial(lax.fori_loop, 0, unroll_count, add_term, unroll=True)
        start = _TailState(first, ones, ones)
        return lax.while_loop(lambda state: is_unfinished(state).any(), add_terms, start)

    return sum_until(u * sum_until(jnp.inf).total).k
