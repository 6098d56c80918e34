"""The tables and notes that maximum-likelihood and pooled fits have in common."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from nljax.tables.fitting.attack_log import AttackLog
from nljax.tables.fitting.specification import GammaGroups

_CALIBRATION_BINS = 20

_MIN_MEDIAN_ROWS = 5
"""If the median target has this many rows, a target with a single row may be a misspelling."""


def build_common_fields(
    log: AttackLog, counts: Float[np.ndarray, "K n"], log_probs: Float[np.ndarray, "K n"]
) -> dict[str, Any]:
    """Fields of `TableFit`. `counts` and `log_probs` are those of the fitted targets."""
    is_available = log_probs > -np.inf
    log_probs = np.where(is_available, log_probs, 0)
    return {
        "calibration": _tabulate_calibration(counts, log_probs, is_available),
        "nests": [str(log.nests.labels[nest]) for nest in log.nests.index],
        "parents": log.nests.parents,
        "columns": log.columns,
        "log_likelihood": float(np.einsum("kn,kn", counts, log_probs)),
        "attacks": float(counts.sum()),
        "periods": len(counts),
        "options": log.requested_options._asdict(),
        "usual": pd.DataFrame(log.compute_feature_means(), list(log.panel.targets)),
        "coverage_is_share": not log.find_invalid_coverage().any(),
    }


def tabulate_gamma(
    log: AttackLog,
    gammas: GammaGroups,
    mu: Float[np.ndarray, " groups"],
    gamma_errors: dict[str, np.ndarray],
    mu_errors: dict[str, np.ndarray],
    is_estimated: np.ndarray,
    bounds: np.ndarray,
) -> pd.DataFrame:
    """A row per nest, from arrays with an entry per group."""
    columns = {"estimate": 1 / mu, **gamma_errors, "inverse": mu}
    columns |= {f"inverse_{kind}": error for kind, error in mu_errors.items()}
    columns |= {"estimated": is_estimated, "bound": bounds}
    return pd.DataFrame(columns).iloc[gammas.nest_group].set_axis(list(log.nests.labels))


def write_model_notes(
    log: AttackLog, names: list[str], gamma: np.ndarray, bounds: np.ndarray, is_converged: bool
) -> list[str]:
    targets, row_counts = np.array(log.panel.targets), np.bincount(log.panel.target)
    is_rare = (row_counts == 1) & (np.median(row_counts) >= _MIN_MEDIAN_ROWS)
    notes = [
        f"Target {name!r} is in one period only; check its spelling."
        for name in targets[is_rare].tolist()
    ]
    if "coverage" in log.panel.table.unused_columns and log.options.coverage_feature is None:
        notes.append("The model leaves out coverage; name it as shared or per target to use it.")
    if log.nests.lone.all():
        notes.append("No targets share a nest, so this is a multinomial logit.")
    notes += [
        f"Feature {name!r} is categorical, and each level is compared with {levels[0]!r}."
        for name, levels in log.columns["levels"].items()
    ]
    if log.sampling.by_period:
        notes.append("With weights, rely on the robust errors, which count each period once.")
    if (is_invalid := log.find_invalid_coverage()).any():
        row = log.panel.describe_row(int(is_invalid.argmax()))
        notes.append(f"{row} has a coverage outside 0 to 1.")
    if not is_converged:
        notes.append("The search did not converge, so these are not the best estimates.")
    for name, value, bound in zip(names, gamma, bounds, strict=True):
        if bound == "parent":
            notes.append(f"The γ of {name!r} ended on its parent's, so this nest adds nothing.")
        elif bound:
            caveat = "; no finite γ is best unless one lies beyond it" * (bound == "upper")
            notes.append(f"The γ of {name!r} ended on its {bound} bound, {value:g}{caveat}.")
        if value < 1:
            notes.append(f"The γ of {name!r} is below 1, so this is no random utility model (RUM).")
    gamma_by_nest = dict(zip(names, gamma, strict=True))
    return notes + [
        f"The γ of {inner!r} is below that of {outer!r}, so this is no random utility model (RUM)."
        for inner, outer in log.nests.parents.items()
        if 1 != gamma_by_nest.get(inner, np.inf) < gamma_by_nest.get(outer, 0)
    ]


def _tabulate_calibration(
    counts: np.ndarray, log_probs: np.ndarray, is_available: np.ndarray
) -> pd.DataFrame:
    """Observed against fitted shares, in bins of the fitted share."""
    share, trials = np.exp(log_probs).ravel(), (is_available * counts.sum(1, keepdims=True)).ravel()
    bins = np.minimum(np.sqrt(share) * _CALIBRATION_BINS, _CALIBRATION_BINS - 1).astype(np.int8)
    sums = np.array([np.bincount(bins, k) for k in (trials, trials * share, counts.ravel())])
    total, fitted, observed = sums[:, sums[0] > 0]
    return pd.DataFrame({"fitted": fitted / total, "observed": observed / total, "chances": total})
