"""Reject coverages from which no amount of data could identify the model.

Whether γ is identified also depends on the attacker; each run's status reports that.
"""

from typing import Annotated, Any

import numpy as np
from jaxtyping import Bool, Float

from nljax.checks import Checked
from nljax.choice.nests import Nests

_TOLERANCE = 1e-10


def require_identified(
    coverage: Annotated[Checked, "K N"], nests: Nests, learn_gamma: bool
) -> None:
    learn_gamma = learn_gamma and not nests.lone.all()
    if learn_gamma and nests.count == 1:
        raise ValueError(
            f"With the single nest {nests.labels[0]!r} only γ·u can be learned; "
            "give its gamma as known."
        )
    if not isinstance(coverage, np.ndarray):
        return
    directions = _compute_directions(coverage)
    if len(coverage) < 3 or _are_parallel(directions, np.zeros(nests.targets, int), [-1]).all():
        raise ValueError(
            "The coverages cannot identify w for target 0 or any other: at least three are "
            "needed, and they must not lie on one line."
        )
    if not learn_gamma:
        return
    # A nest's value has up to two modes across coverages that leave its inner shares unchanged:
    # one from γ, and one from a common slope if its targets' coverages are collinear.
    collinear = _are_parallel(directions, nests.of_target, nests.last)
    slope_modes = directions[:, nests.last] * collinear
    gamma_modes = _standardize_columns(_compute_generic_inclusive(directions, nests)) * ~nests.lone
    gamma_modes -= slope_modes * (slope_modes * gamma_modes).sum(0)
    confounded = (np.linalg.norm(gamma_modes, axis=0) < _TOLERANCE) & ~nests.lone
    modes = np.hstack([slope_modes, _standardize_columns(gamma_modes)])
    # A mode that all nests have in common changes no probability.
    has_common_mode = np.linalg.norm(modes, 2) ** 2 / nests.count > 1 - 1e-12
    if confounded.any() or has_common_mode:
        nest = np.argmax(confounded if confounded.any() else collinear & ~nests.lone)
        raise ValueError(
            f"The coverages cannot identify gamma of nest {nests.labels[nest]!r}; "
            "vary its targets' coverages independently, or give gamma as known."
        )


def require_identified_within_nests(coverage: Float[np.ndarray, "K N"], nests: Nests) -> None:
    """The closed form learns a nest's slopes from that nest's shares alone."""
    directions = _compute_directions(coverage)
    collinear = np.flatnonzero(_are_parallel(directions, nests.of_target, nests.last) & ~nests.lone)
    if collinear.size:
        raise ValueError(
            f"The coverages cannot identify the slopes in nest {nests.labels[collinear[0]]!r} "
            "in closed form, as its targets' coverages are collinear; vary them independently."
        )


def _compute_directions(coverage: Float[np.ndarray, "K N"]) -> Float[np.ndarray, "K N"]:
    is_constant = np.ptp(coverage, axis=0) < _TOLERANCE
    if is_constant.any():
        raise ValueError(
            f"Target {is_constant.argmax()} has the same coverage in every row, so its w and c are "
            "confounded; vary that coverage."
        )
    return _standardize_columns(coverage)


def _standardize_columns(columns: Float[np.ndarray, "K n"]) -> Float[np.ndarray, "K n"]:
    centered = columns - columns.mean(0)
    return centered / np.maximum(np.linalg.norm(centered, axis=0), 1e-300)


def _are_parallel(
    directions: Float[np.ndarray, "K N"], group_index: np.ndarray, references: Any
) -> Bool[np.ndarray, " groups"]:
    """Whether all of a group's directions are parallel to that of its reference target."""
    axis = directions[:, references][:, group_index]
    residual = np.linalg.norm(directions - axis * (axis * directions).sum(0), axis=0)
    return np.bincount(group_index, residual > _TOLERANCE) == 0


def _compute_generic_inclusive(directions: np.ndarray, nests: Nests) -> Float[np.ndarray, "K G"]:
    """Inclusive values of a random attacker, with slopes large enough to show curvature."""
    slope, offset = np.random.default_rng(0).normal(size=(2, nests.targets))
    weights = np.exp(2 * slope * directions + offset)
    return np.log([np.bincount(nests.of_target, row) for row in weights])
