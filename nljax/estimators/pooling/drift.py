"""The basis in which each target's risk drifts: cosines over the log and the forecast horizon.

    B_m(t) = √(2·f_m)·cos(π·m·(t + ½)/L),      m = 1 … M,

less its attack-weighted mean over the log. t counts periods, L is the length of the log and the
horizon, and the spectrum f sums to 1. The rows beyond the log give the forecast, so draws of the
coefficients carry the forecast's uncertainty.
"""

import bisect
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from nljax.choice.nests import Nests
from nljax.estimators.pooling.precision import estimate_costs

REFERENCE_LENGTH = 56
"""A year of weeks and the default horizon. A longer log gets proportionally more cosines."""

_REFERENCE_COSINE_COUNT, _CORNER_FREQUENCY = 12, 4.0
"""At the reference length: about a cosine a month, and risk that is correlated over a month."""

MIN_PERIODS_PER_COSINE = 4

_MAX_COSINE_COUNT = 96
"""The full resolution for 448 periods. A target's block costs the cube of this."""

_MAX_OPERATIONS, _MAX_OPERATIONS_PER_TARGET = 4 * 10**9, 4 * 10**6
"""For one factorization, of which a fit takes some dozens. The larger of the two limits applies."""


class DriftBasis(NamedTuple):
    logged: Float[np.ndarray, "K M"]
    forecast: Float[np.ndarray, " M"]
    """The mean over the horizon."""

    @classmethod
    def build_static(cls, period_count: int) -> "DriftBasis":
        return cls(np.zeros((period_count, 0)), np.zeros(0))


def count_affordable_cosines(period_count: int, nests: Nests) -> int:
    """The most cosines that keep the cost of a fit linear in the targets; 0 if none do."""
    budget = max(_MAX_OPERATIONS, _MAX_OPERATIONS_PER_TARGET * nests.targets)
    counts = range(1, _MAX_COSINE_COUNT + 1)
    return bisect.bisect(
        counts, budget, key=lambda m: min(estimate_costs(period_count, nests, 2 + m))
    )


def build_cosines(
    times: Float[np.ndarray, " n"], length: float, count: int
) -> Float[np.ndarray, "n count"]:
    return np.cos(np.pi * np.outer(times + 0.5, np.arange(1, count + 1)) / length)


def build_drift_basis(
    times: Float[np.ndarray, " K"], totals: Float[np.ndarray, " K"], horizon: int, max_count: int
) -> DriftBasis:
    """`times` start at 0 and are in periods. `totals` are the attacks in each period."""
    logged_length = times.max() + 1
    length = logged_length + horizon
    scale = max(length / REFERENCE_LENGTH, 1)
    resolvable_count = len(np.unique(times)) // MIN_PERIODS_PER_COSINE
    count = min(int(_REFERENCE_COSINE_COUNT * scale), resolvable_count, max_count)

    # f is the mean of two AR(1) spectra: one on the scale of some periods, which patrols react to,
    # and one on the scale of the whole log. Up to the reference length they are the same.
    corners = _CORNER_FREQUENCY * np.array([[scale], [1]])
    spectra = 1 / (np.arange(1, count + 1) ** 2 + corners**2)
    amplitudes = np.sqrt(2 * (spectra / spectra.sum(1, keepdims=True)).mean(0))
    logged = amplitudes * build_cosines(times, length, count)
    future = amplitudes * build_cosines(logged_length + np.arange(horizon), length, count)
    mean = np.average(logged, 0, totals + 1e-9)
    return DriftBasis(logged - mean, future.mean(0) - mean)
