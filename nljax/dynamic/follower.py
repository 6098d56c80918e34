"""The follower: standardized features, utility gaps, ties, and best-reply constraints."""

import math
from typing import Annotated, Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from nljax import checks
from nljax.checks import Checked, Numbers
from nljax.dynamic.game import MAX_FEATURES, get_namespace

TIE_TOLERANCE = 1e-9
"""Replies this close, relative to the largest difference between those two, are tied."""

FEASIBILITY_TOLERANCE = 1e-11
"""The maximum constraint violation of a computed strategy."""

_ROUNDING_TOLERANCE = 1e-14
"""Relative to the operands, a difference below this (45 ulps) is rounding error."""

_OUTLIER_RATIO = 1e3
"""A reply whose feature is this many times the median reply's does not set that feature's unit.
Otherwise a margin of 1/episodes, at 10³ episodes, would exceed every gap between the others."""

_MAX_GAP_RATIO = 1e7
"""Beyond this ratio between two replies' gaps, `TIE_TOLERANCE` exceeds 1% of the smaller gap."""


class Quantal(eqx.Module):
    """A follower who replies b with probability softmax_b(rationality·xᵀM_b·θ).

    Pass it in place of θ. At rationality 0 it replies uniformly, and it converges to the rational
    follower as `rationality` grows, except that it breaks ties at random.
    """

    theta: Float[Array, "*batch p"]
    rationality: Float[Array, "*batch"]

    def __init__(
        self, theta: Annotated[Numbers, " p"], rationality: Annotated[Numbers, ""]
    ) -> None:
        self.theta = jnp.asarray(checks.check_finite("theta", theta))
        self.rationality = jnp.asarray(checks.check_scalar("rationality", rationality))

    def logits(self, features: Float[Array, "n m p"]) -> Float[Array, "n m"]:
        """Relative to the reference reply's; NaN for a traced rationality below 0."""
        logits = self.rationality * ((features - _select_reference(features)) @ self.theta)
        return jnp.where(self.rationality >= 0, logits, jnp.nan)


def check_follower(follower: Any, features: Float[Array, "n m p"]) -> Checked | Quantal:
    is_quantal = isinstance(follower, Quantal)
    theta = checks.check_finite("theta", follower.theta if is_quantal else follower)
    if theta.shape != features.shape[-1:]:
        raise ValueError(
            f"theta needs one entry per feature ({features.shape[-1]}), "
            f"but its shape is {theta.shape}."
        )
    if is_quantal:
        return follower
    if isinstance(theta, np.ndarray) and not theta.any():
        raise ValueError("theta is 0, so all replies tie; pass a nonzero vector.")
    is_concrete = checks.is_concrete(features, theta)
    if is_concrete and len(unresolved := np.argwhere(find_unresolved_gaps(features, theta))):
        action, reply, rival = unresolved[0]
        utilities = np.asarray(features)[:, [reply, rival]] @ theta
        magnitudes = np.abs(utilities).max(1)
        raise ValueError(
            f"The utilities (features @ theta) of replies {reply} and {rival} reach "
            f"{magnitudes.max():.3g} under action {magnitudes.argmax()} but differ by "
            f"{np.ptp(utilities[action]):.3g} under action {action}, which counts as a tie at "
            "that scale; reduce the largest cost to about 10,000 times the other utilities."
        )
    return theta


def find_unresolved_gaps(features: Any, theta: Any) -> Bool[Array | np.ndarray, "n m m"]:
    """Mask the nonzero gaps that a prohibitive cost under another action would turn into ties."""
    xp = get_namespace(features, theta)
    features, theta = xp.asarray(features), xp.asarray(theta)
    gaps = abs(subtract_pairs(features) @ theta)
    operands = abs(features) @ abs(theta)
    operands = xp.maximum(operands[:, :, None], operands[:, None])
    # The geometric mean keeps a coincidental cancellation (a real tie) from counting as small.
    sizes = xp.sqrt(gaps) * xp.sqrt(operands)
    sizes = xp.where(gaps > _ROUNDING_TOLERANCE * operands, sizes, xp.inf)
    # A few negligible utilities are ties too. The lower quartile of the gaps to the nearest rival
    # is the ordinary scale even if most cells have a prohibitive cost.
    nearest = xp.sort(sizes.min(2).ravel())
    typical = nearest[(xp.isfinite(nearest).sum() - 1) // 4]
    # `compute_gaps` also zeroes rounding error, which gets the same 1% limit as `TIE_TOLERANCE`.
    min_size = xp.maximum(gaps / _MAX_GAP_RATIO, 100 * _ROUNDING_TOLERANCE * operands).max(0)
    return xp.maximum(sizes, typical) < min_size


def _find_inliers(features: Float[Array, "n m p"]) -> Bool[Array, "m p"]:
    """For each feature, the replies without a huge offset that is common to all actions."""
    magnitude = jnp.abs(features).max(0)
    median = jnp.nanquantile(jnp.where(magnitude > 0, magnitude, jnp.nan), 0.5, 0, method="lower")
    threshold = _OUTLIER_RATIO * median
    is_outlier = (jnp.abs(features).min(0) > threshold) & (jnp.ptp(features, axis=0) < threshold)
    return ~is_outlier | jnp.isinf(_compute_span(features, ~is_outlier))


def _compute_span(
    features: Float[Array, "n m p"], included: Bool[Array, "m p"]
) -> Float[Array, " p"]:
    """The largest difference between the included replies; infinite if it is only rounding."""
    high = features.max(1, where=included, initial=-jnp.inf)
    low = features.min(1, where=included, initial=jnp.inf)
    span = (high - low).max(0)
    return jnp.where(span > 1e-13 * jnp.maximum(high, -low).max(0), span, jnp.inf)


def compute_units(features: Float[Array, "n m p"]) -> Float[Array, " p"]:
    """For each feature, the largest difference between inlier replies."""
    return _compute_span(features, _find_inliers(features))


def _select_reference(features: Float[Array, "n m p"]) -> Float[Array, "n 1 p"]:
    """The first inlier reply's features. Subtracting an outlier's would lose the others' digits."""
    return jnp.take_along_axis(features, _find_inliers(features).argmax(0)[None, None], 1)


def standardize_features(features: Float[Array, "n m p"]) -> Float[Array, "n m p"]:
    """Features relative to the reference reply's, divided by `compute_units`."""
    return (features - _select_reference(features)) / compute_units(features)


def subtract_pairs[T: (Array, np.ndarray)](values: T) -> T:
    """From (n, m, ...) to (n, m, m, ...): entry [a, b, b′] is values[a, b] − values[a, b′]."""
    return values[:, :, None] - values[:, None]


def compute_gaps(
    features: Float[Array, "n m p"], theta: Float[Array, " p"]
) -> Float[Array, "n m m"]:
    """The utility of reply b less that of b′ under each action; NaN for a traced θ of 0.

    Each pair is scaled to a largest magnitude of 1, so that the tolerances are relative to that
    pair, and a third reply's utility has no effect on their comparison.
    """
    gaps = subtract_pairs(features) @ theta
    magnitude = (jnp.abs(features) @ jnp.abs(theta)).max(0)
    magnitude = jnp.maximum(magnitude, magnitude[:, None])
    is_rounding_error = jnp.abs(gaps) <= _ROUNDING_TOLERANCE * magnitude
    gaps -= lax.stop_gradient(jnp.where(is_rounding_error, gaps, 0))  # A zero gap has a derivative.
    scale = lax.stop_gradient(jnp.abs(gaps).max(0))
    return jnp.where(theta.any(), gaps / jnp.where(scale > 0, scale, 1), jnp.nan)


def find_duplicate_replies(features: Float[Array, "n m p"]) -> Bool[Array, "n m m"]:
    """For each action, the pairs of replies with equal features, which tie under every θ."""
    magnitude = jnp.abs(features).max(0)
    tolerance = _ROUNDING_TOLERANCE * jnp.maximum(magnitude, magnitude[:, None])
    return (jnp.abs(subtract_pairs(features)) <= tolerance).all(-1)


def compute_row_scale(magnitude: Float[Array, "*rows"]) -> Float[Array, "*rows"]:
    """A divisor for constraints, which keeps an outlier reply's rounding error within tolerance.

    It is 1 between inlier replies, whose gaps in standard units are at most √p.
    """
    return jnp.maximum(magnitude / math.sqrt(MAX_FEATURES), 1)


def build_constraints(
    gaps: Float[Array, "n m m k"], margin: Float[Array, "#k"], duplicates: Bool[Array, "n m m"]
) -> Float[Array, "rivals n m k"]:
    """Rows A such that a strategy x with A·x ≥ 0 makes the reply best by the margin.

    Duplicates always tie, and ties are broken in the leader's favour, so they need no margin.
    """
    m = gaps.shape[1]
    rivals = (np.arange(1, m)[:, None] + np.arange(m)) % m
    rows = gaps[:, np.arange(m), rivals] - margin
    rows /= compute_row_scale(jnp.abs(rows).max(0))
    return jnp.where(duplicates[:, rivals, np.arange(m), None], 0.0, rows).swapaxes(0, 1)


def find_best_replies(
    gaps: Float[Array, "n m m"], strategy: Float[Array, "S n"]
) -> Bool[Array, "S m"]:
    """The replies that no other reply beats by more than `TIE_TOLERANCE`."""
    min_gap = jnp.tensordot(strategy, gaps, 1).min(2)
    # The maximum is 0 unless rounding makes the comparisons cyclic. Some reply is best even then.
    return min_gap >= min_gap.max(1, keepdims=True) - TIE_TOLERANCE
