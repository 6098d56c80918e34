"""Name the parameters that are responsible if a table's likelihood has no unique maximum."""

from collections.abc import Iterable
from itertools import compress

import numpy as np

from nljax.estimators.fit import Status
from nljax.estimators.linear import LinearFit, find_unidentified

_MIN_DIVERGING_STEP = 0.1
"""A coefficient is reported as diverging if its step is at least this fraction of the largest."""

_MU_TOLERANCE = 1e-9
"""The search cannot distinguish a smaller |1/γ| from 0."""


def require_maximum(fit: LinearFit, names: list[str]) -> str:
    """Raise if there is none. Otherwise list the parameters that only vanishing shares identify."""

    def format_selected(mask: np.ndarray) -> str:
        return join_names(compress(names, mask))

    status, is_flat = fit.optimum.status, np.asarray(fit.covariances.flat)
    is_gamma = np.arange(len(names)) >= len(names) - len(fit.box.low)
    if infinite := format_selected(
        is_gamma & (abs(np.asarray(fit.optimum.model_params)) < _MU_TOLERANCE)
    ):
        raise ValueError(f"No finite value of {infinite} is best; keep gamma within bounds.")
    if status == Status.OK and not is_flat.any():
        return ""

    is_unidentified = find_unidentified(fit)
    if gammas := format_selected(is_unidentified & is_gamma):
        hint = "fix that gamma, or add a feature that varies"
        raise ValueError(f"The data cannot identify {gammas}; {hint}.")
    if collinear := format_selected(is_unidentified):
        raise ValueError(f"The data cannot identify {collinear}; drop one, as they are collinear.")

    # Vanishing shares can also leave a γ undetermined although the multinomial logit has a maximum.
    only_gammas = is_flat.any() and fit.logit.status != Status.NO_MAXIMUM
    if Status.NO_MAXIMUM in (status, fit.logit.status) and not only_gammas:
        search = fit.logit if fit.logit.status == Status.NO_MAXIMUM else fit.optimum
        steps = np.abs(np.nan_to_num(search.step)) * ~is_gamma
        is_large = steps >= _MIN_DIVERGING_STEP * steps.max()
        mask = is_large if steps.max() > _MIN_DIVERGING_STEP else is_flat
        diverging = format_selected(mask & ~is_gamma) or format_selected(steps == steps.max())
        raise ValueError(
            f"The likelihood has no maximum, because {diverging} can predict some choices "
            "perfectly; drop or share that coefficient, or add data."
        )
    if status in (Status.OK, Status.SINGULAR):
        flat = format_selected(is_flat) or format_selected(is_gamma)
        raise ValueError(f"These attacks leave {flat} undetermined; fix a gamma, or add data.")
    if status == Status.NOT_FINITE:
        raise ValueError("The likelihood overflows; check the table for a huge number.")
    return format_selected(is_flat)


def join_names(names: Iterable[str], max_count: int = 8) -> str:
    """The default `max_count` fills about one line."""
    names = list(names)
    suffix = f" and {len(names) - max_count:,} more" if len(names) > max_count else ""
    return ", ".join(names[:max_count]) + suffix
