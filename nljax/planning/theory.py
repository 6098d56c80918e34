"""The paper's constants and guarantees for the closed form. `docs/mathematics.md` derives them.

They hold, but require some 10¹² times the attacks that are needed: plan with `samples_needed`.
"""

from __future__ import annotations

import math
from typing import Annotated, Any, NamedTuple

import numpy as np

from nljax import checks
from nljax.checks import Numbers
from nljax.choice.model import NestedLogit, require_single_model
from nljax.choice.nests import Nests

__all__ = ["Constants", "constants", "gamma_error_bound", "theorem_one_samples"]


class Constants(NamedTuple):
    """The constants of an attacker and its coverages on which the paper's guarantees depend."""

    lam: float
    """λ: the minimum |determinant| of equation 6."""
    nu: float
    """ν: the minimum coverage difference that equation 7 divides by."""
    rho: float
    """ρ: the minimum attack probability."""
    phi: float
    """φ: the minimum |denominator| of equation 18; NaN for a single nest."""
    theta: float
    """θ: the largest |β| of equation 16."""


def constants(model: NestedLogit, coverage: Annotated[Numbers, "3 N"]) -> Constants:
    """λ, ν, ρ, φ and θ, with the references that `closed_form` takes.

    Examples:
        >>> import nljax as nl
        >>> [round(value, 4) for value in constants(*nl.examples.two_by_two())[:4]]
        [0.0025, 0.05, 0.1041, 0.0054]
    """
    nests = require_single_model(model, "theory").nests
    table = np.asarray(checks.check_coverage_table(coverage, nests.targets))
    if len(table) != 3:
        raise ValueError(f"The paper's theory is for exactly 3 coverages, not {len(table)}.")
    gamma = np.asarray(model.gamma)
    if nests.lone.all():
        nests, gamma = Nests.of([0] * nests.targets), np.ones(1)
    scaled = gamma[nests.of_target] * np.asarray(model.utility(table))
    inclusive = np.full((nests.count, 3), -np.inf)
    np.logaddexp.at(inclusive, nests.of_target, scaled.T)
    inclusive = np.where(nests.lone, table[:, nests.last], inclusive.T)
    deltas, beta = table[0] - table[1:], inclusive[0] - inclusive[1:]
    base = np.full(nests.count, np.flatnonzero(~nests.lone)[-1])
    return Constants(
        lam=_compute_min_determinant(deltas, nests.last[nests.of_target]),
        nu=float(np.abs(deltas).max(0).min()),
        rho=float(model.probs(table).min()),
        phi=_compute_min_determinant(beta, base),
        theta=float(np.abs(beta).max()),
    )


def theorem_one_samples(
    model: NestedLogit,
    coverage: Annotated[Numbers, "3 N"],
    error: float | int = 0.1,
    delta: float = 0.05,
) -> float:
    """Attacks per coverage after which, γ known, u(x) is within `error` with chance 1 − `delta`."""
    (lam, nu, rho, _, _), union_factor = _prepare_guarantee(model, coverage, delta)
    ratio_error = min(float(checks.check_positive("error", error)) * lam * nu / 512, 1)
    scale = rho * ratio_error**2
    return union_factor / scale if scale else math.inf


def gamma_error_bound(
    model: NestedLogit,
    coverage: Annotated[Numbers, "3 N"],
    samples: float | int,
    delta: float = 0.05,
) -> float:
    """A bound on every |1/γ̂ − 1/γ| that holds with chance 1 − `delta`; infinite for few attacks."""
    (lam, nu, rho, phi, theta), union_factor = _prepare_guarantee(model, coverage, delta)
    attacks = float(checks.check_positive("samples", samples))
    if not lam * nu * rho:
        return math.inf
    scaled = math.sqrt(union_factor / (rho * attacks)) / (nu * lam)
    numerator = 880 * max(-math.log(rho), theta) * scaled
    denominator = 144 * scaled * (2 * theta + 72 * scaled)
    return (numerator + denominator) / (phi - denominator) if phi > denominator else math.inf


def _compute_min_determinant(deltas: np.ndarray, reference: np.ndarray) -> float:
    determinant = deltas[0] * deltas[1, reference] - deltas[1] * deltas[0, reference]
    others = np.abs(determinant[reference != np.arange(len(reference))])
    return float(others.min()) if others.size else math.nan


def _prepare_guarantee(model: NestedLogit, coverage: Any, delta: Any) -> tuple[Constants, float]:
    """Check the proof's assumptions. Return the constants, and m·ρ·ε′² from equations 22 and 23
    and a union bound."""
    values, nests = constants(model, coverage), model.nests
    if not model.is_rum or (nests.lone.any() and not nests.lone.all()):
        raise ValueError(
            "The paper's proof needs every gamma to be 1 or more, and no one-target nest beside "
            "larger ones; use samples_needed."
        )
    share_count = 3 * (nests.targets + nests.count)
    return values, 4 * math.log(2 * share_count / float(checks.check_probability("delta", delta)))
