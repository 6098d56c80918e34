"""The fraction ρ of deterred attacks that do not happen, from the periods' totals.

With I the top-level inclusive value and q the probability that an attack is recorded,

    log E[total] = ρ·[I(x) − I(x̄)] + log Σ D·q + constant + trend.

That is a quasi-Poisson regression, in which D and I are taken at the posterior's mode.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import softmax

from nljax.estimators.pooling.drift import REFERENCE_LENGTH, build_cosines

_GRID = np.linspace(0, 1, 21)

_PRIOR = np.r_[1, np.full(19, 1 / 19), 1] / 3
"""A third on pure displacement, a third on pure prevention, and a third spread between."""

_REFERENCE_TREND_COUNT, _MAX_TREND_COUNT, _MIN_PERIODS_PER_TREND = 4, 64, 6
"""The trend has a cosine for each quarter of the reference length, with a standard normal prior."""

_MIN_DEGREES_OF_FREEDOM = 3
"""With fewer, the totals say nothing about their own dispersion, and ρ keeps its prior."""

_RIDGE = 0.01
"""Keeps the regression regular if the effect of coverage is the same in every period."""

_NEWTON_STEPS = 12
"""From the saturated start, Newton's method on a Poisson regression needs about half as many."""


class PeriodEffects(NamedTuple):
    deterrence: Float[Any, " K"]
    """I(x) − I(x̄)."""
    exposure: Float[Any, " K"]
    """Σ D·q."""


def sample_prevention(
    totals: Float[np.ndarray, " K"],
    effects: PeriodEffects,
    times: Float[np.ndarray, " K"] | None,
    min_dispersion: float,
    draw_count: int,
) -> Float[np.ndarray, " draws"]:
    """Both draws of an antithetic pair share a ρ. Golden-ratio quantiles stratify every prefix."""
    observed = effects.exposure > 0
    trend = _build_trend(times, len(totals))[observed]
    deterrence, exposure = (x[observed] for x in effects)
    posterior = _compute_posterior(totals[observed], deterrence, exposure, trend, min_dispersion)
    quantiles = (0.5 + np.arange(draw_count) // 2 * (np.sqrt(5) - 1) / 2) % 1
    return _GRID[np.searchsorted(posterior.cumsum()[:-1], quantiles)]


def _build_trend(
    times: Float[np.ndarray, " K"] | None, period_count: int
) -> Float[np.ndarray, "K trend"]:
    if times is None:
        return np.zeros((period_count, 0))
    length = times.max() + 1
    count = int(_REFERENCE_TREND_COUNT * max(length / REFERENCE_LENGTH, 1))
    count = min(count, period_count // _MIN_PERIODS_PER_TREND, _MAX_TREND_COUNT)
    return build_cosines(times, length, count)


def _compute_posterior(
    totals: Float[np.ndarray, " K"],
    deterrence: Float[np.ndarray, " K"],
    exposure: Float[np.ndarray, " K"],
    trend: Float[np.ndarray, "K trend"],
    min_dispersion: float,
) -> Float[np.ndarray, " grid"]:
    design = np.column_stack([deterrence, np.ones(len(totals)), trend])
    degrees_of_freedom = len(totals) - design.shape[1]
    if degrees_of_freedom < _MIN_DEGREES_OF_FREEDOM:
        return _PRIOR
    prior_precision = np.diag(np.r_[_RIDGE, 0, np.ones(trend.shape[1])])

    # Iteratively reweighted least squares.
    expected = (totals + totals.mean()) / 2
    beta, precision = np.zeros(design.shape[1]), prior_precision
    for _ in range(_NEWTON_STEPS):
        precision = design.T @ (expected[:, None] * design) + prior_precision
        response = expected * np.log(expected / exposure) + totals - expected
        beta = np.linalg.solve(precision, design.T @ response)
        expected = np.maximum(exposure * np.exp(design @ beta), np.finfo(float).tiny)

    # The dispersion is estimated, so the likelihood of ρ is Student's t.
    dispersion = ((totals - expected) ** 2 / expected).sum() / degrees_of_freedom
    variance = max(dispersion, min_dispersion) * np.linalg.inv(precision)[0, 0]
    squares = (_GRID - beta[0]) ** 2 / (variance * degrees_of_freedom)
    return softmax(np.log(_PRIOR) - (degrees_of_freedom + 1) / 2 * np.log1p(squares))
