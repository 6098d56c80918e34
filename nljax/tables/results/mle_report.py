"""Build a `TableFit` from a maximum-likelihood estimate."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from nljax.choice.tree import Tree
from nljax.estimators.linear import LinearFit
from nljax.estimators.logit_test import compute_p_value
from nljax.tables.fitting.attack_log import AttackLog
from nljax.tables.fitting.maximum_likelihood import LikelihoodEstimate
from nljax.tables.results.covariance import GAMMA_PREFIX
from nljax.tables.results.report import build_common_fields, tabulate_gamma, write_model_notes
from nljax.tables.results.table_fit import TableFit


def report_mle(log: AttackLog, estimate: LikelihoodEstimate) -> TableFit:
    fit, gammas, mu, indices = estimate.fit, estimate.gammas, estimate.mu, estimate.fitted_indices
    covariances = _mask_covariances(fit)
    coefficients, gamma_errors, mu_errors = {"estimate": estimate.coefficients}, {}, {}
    for kind, matrix in covariances.items():
        stderr = np.sqrt(np.maximum(matrix.diagonal(), 0))
        errors, mu_errors[kind] = np.split(stderr, [len(indices)])
        gamma_errors[kind] = mu_errors[kind] / mu**2
        coefficients[kind] = np.full(len(estimate.scales), np.nan)
        coefficients[kind][indices] = errors / estimate.scales[indices]

    is_estimated, is_fitted = ~np.asarray(fit.box.fixed), estimate.is_fitted
    conditions = [~np.asarray(fit.fit.on_bound), mu == fit.box.low, mu == fit.box.high]
    bounds = np.select(conditions, ["", "upper", "lower"], "parent")
    notes = [
        f"Target {log.panel.targets[target]!r} was never attacked, so the likelihood has no "
        "maximum in its constant; the rest is fitted without it."
        for target in np.flatnonzero(~is_fitted).tolist()
    ]
    notes += write_model_notes(log, gammas.names, 1 / mu, bounds, estimate.is_converged)
    if names := estimate.weakly_identified:
        notes.append(f"These attacks barely determine {names}; do not rely on them.")

    counts = log.counts if is_fitted.all() else log.counts[:, is_fitted]
    return TableFit(
        coefficients=pd.DataFrame(coefficients, estimate.terms.names),
        gamma=tabulate_gamma(log, gammas, mu, gamma_errors, mu_errors, is_estimated, bounds),
        utility=estimate.utility,
        covariances={k: _label_matrix(v, estimate, log.nests) for k, v in covariances.items()},
        parameters=len(indices) + int(is_estimated.sum()),
        logit_test=_run_logit_test(fit, log.sampling.by_period),
        notes=notes,
        ok=estimate.is_converged,
        **build_common_fields(log, counts, fit.compute_log_probs()),
    )


def _mask_covariances(fit: LinearFit) -> dict[str, Float[np.ndarray, "P P"]]:
    """By kind of standard error, with NaN for a fixed γ and for an unidentified parameter."""
    hessian, robust, clustered, is_flat = fit.covariances
    matrices = {"stderr": hessian, "robust_stderr": robust, "clustered_stderr": clustered}
    is_identified = (hessian.diagonal() > 0) & ~is_flat
    mask = is_identified & is_identified[:, None]
    return {k: np.where(mask, v, np.nan) for k, v in matrices.items() if v is not None}


def _label_matrix(matrix: np.ndarray, estimate: LikelihoodEstimate, nests: Tree) -> pd.DataFrame:
    """Convert a covariance to the features' units, and from μ to γ by dγ = −dμ/μ²."""
    terms, gammas, indices = estimate.terms, estimate.gammas, estimate.fitted_indices
    estimated_nests = np.flatnonzero(np.isnan(gammas.fixed_gamma)[gammas.nest_group])
    groups = gammas.nest_group[estimated_nests]
    rows = np.append(np.arange(len(indices)), len(indices) + groups)
    jacobian = np.append(1 / estimate.scales[indices], -1 / estimate.mu[groups] ** 2)
    matrix = (matrix + matrix.T)[np.ix_(rows, rows)] / 2 * np.outer(jacobian, jacobian)
    gamma_names = [f"{GAMMA_PREFIX}{nests.labels[nest]}" for nest in estimated_nests]
    names, all_names = [terms.names[k] for k in indices] + gamma_names, terms.names + gamma_names
    return pd.DataFrame(matrix, names, names).reindex(all_names, columns=all_names)


def _run_logit_test(fit: LinearFit, is_weighted: bool) -> dict[str, Any] | None:
    """The likelihood-ratio test against the multinomial logit.

    With γ = 1 on the bound, half of the null distribution has one degree of freedom fewer. That is
    exact for one γ, and for several an upper bound on p (Kodde and Palm, 1986). With weights the
    statistic is divided by the mean design effect on μ (Rao and Scott, 1984), if that is above 1.
    """
    low, high = fit.box
    df = int((low < high).sum())
    if not df or (high < 1).any() or (low > 1).any():
        return None  # The multinomial logit is this model itself, or is not nested in it.
    statistic = max(2 * float(fit.logit.loss - fit.optimum.loss), 0.0)
    if is_weighted:
        indices = len(fit.optimum.model_params) - len(low) + np.flatnonzero(low < high)
        hessian, robust = (np.asarray(c)[np.ix_(indices, indices)] for c in fit.covariances[:2])
        statistic /= max(float(np.trace(np.linalg.pinv(hessian) @ robust) / df), 1)
    is_one_sided = bool((high[low < high] == 1).any())
    p_value = compute_p_value(statistic, df, is_one_sided)
    return {"statistic": statistic, "df": df, "p_value": p_value, "one_sided": is_one_sided}
