"""The log-likelihood of periods that are held out of the fit."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from nljax import checks
from nljax.tables.fitting.attack_log import AttackLog
from nljax.tables.fitting.maximum_likelihood import estimate_mle
from nljax.tables.fitting.pooled import estimate_pooled
from nljax.tables.fitting.prediction import Predictor


def cross_validate(log: AttackLog, method: str, folds: int) -> pd.DataFrame:
    """Each fold holds out every `folds`-th period that has attacks."""
    periods = np.flatnonzero(log.counts.sum(1))
    if len(periods) < 2:
        raise ValueError("Holding periods out needs two or more that have attacks; add data.")
    folds = min(checks.check_count("folds", folds, minimum=2), len(periods))
    totals = np.zeros(3)
    for fold in range(folds):
        test_counts = np.zeros_like(log.counts)
        test_counts[periods[fold::folds]] = log.counts[periods[fold::folds]]
        train, is_attacked = log._replace(counts=log.counts - test_counts), test_counts > 0
        multinomial = train._replace(options=log.options._replace(gamma=1))
        try:
            log_probs = [_fit_log_probs(variant, method) for variant in (train, multinomial)]
        except ValueError as error:
            message = f"Without fold {fold + 1} of {folds} there is no fit. {error}"
            raise ValueError(message) from None
        log_probs.append(_compute_log_shares(train))
        totals += [test_counts[is_attacked] @ values[is_attacked] for values in log_probs]
    columns = {"log_likelihood": totals, "per_attack": totals / log.counts.sum()}
    return pd.DataFrame(columns, ["this model", "plain logit", "past shares"])


def _fit_log_probs(log: AttackLog, method: str) -> Float[np.ndarray, "K N"]:
    """For every period, including those without attacks."""
    if method == "pooled":
        if (fit := estimate_pooled(log, with_errors=False).fit).converged:
            return fit.log_probs
    elif (estimate := estimate_mle(log)).is_converged:
        mu = pd.Series(estimate.mu[estimate.gammas.nest_group], list(log.nests.labels))
        return Predictor(estimate.utility, mu, log.nests, log.columns).compute_log_probs(log.panel)
    raise ValueError("The search did not converge; use fewer folds.")


def _compute_log_shares(log: AttackLog) -> Float[np.ndarray, "K N"]:
    """Empirical shares among the available targets. A pseudocount of 0.5 keeps each above 0."""
    weights = log.panel.get_available_grid(log.available_rows) * (log.counts.sum(0) + 0.5) + 1e-300
    return np.log(weights / weights.sum(1, keepdims=True))
