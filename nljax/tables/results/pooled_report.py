"""Build a `TableFit` from a pooled estimate."""

import math
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from nljax.estimators.pooling.hierarchy import Coefficients
from nljax.tables.advice.assumptions import Prevention, Slope, describe_assumptions
from nljax.tables.advice.new_targets import TargetSpreads
from nljax.tables.fitting.attack_log import AttackLog
from nljax.tables.fitting.diagnostics import join_names
from nljax.tables.fitting.draws import INTERVAL_QUANTILES, Draws
from nljax.tables.fitting.pooled import PooledEstimate
from nljax.tables.fitting.specification import UtilityTerms
from nljax.tables.results.findings import write_findings
from nljax.tables.results.report import build_common_fields, tabulate_gamma, write_model_notes
from nljax.tables.results.table_fit import TableFit


def report_pooled(log: AttackLog, estimate: PooledEstimate) -> TableFit:
    fit, gammas, scales, drift, exposure = estimate
    options, targets, errors = log.options, log.panel.targets, fit.uncertainty
    terms = UtilityTerms.from_options(options, targets, np.ones(len(targets), bool))
    draws = errors.draws

    def split_by_term(values: Coefficients, power: int = 1) -> list[Any]:
        """In the order of `terms`, and in the features' original units. Variances have power 2."""
        shared = np.moveaxis(values.shared / np.array(list(scales.values())) ** power, -1, 0)
        by_feature = dict(zip(scales, shared[..., None], strict=True))
        return [*(by_feature.get(name, values.w) for name in terms.features), values.c]

    def flatten_terms(values: Coefficients, power: int = 1) -> Float[np.ndarray, " coefficients"]:
        flat = np.empty(len(terms.names) + 1)  # The extra entry takes the writes to index −1.
        for indices, row in zip(terms.indices, split_by_term(values, power), strict=True):
            flat[indices] = row
        return flat[:-1]

    variances = {"stderr": Coefficients(*(d.var(0) for d in draws)), "robust_stderr": errors.robust}
    if errors.clustered is not None:
        variances["clustered_stderr"] = errors.clustered
    coefficients = {"estimate": flatten_terms(fit.estimate)}
    coefficients |= {kind: np.sqrt(flatten_terms(values, 2)) for kind, values in variances.items()}

    is_estimated, mu = np.isnan(gammas.fixed_gamma), 1 / fit.estimate.gamma
    gamma_errors = {k: np.where(is_estimated, v.gamma**0.5, np.nan) for k, v in variances.items()}
    mu_errors = {kind: error * mu**2 for kind, error in gamma_errors.items()}
    mu_errors["stderr"] = np.where(is_estimated, (1 / draws.gamma).std(0), np.nan)
    bounds = np.full(len(mu), "")

    notes = write_model_notes(log, gammas.names, 1 / mu, bounds, bool(fit.converged))
    if unattacked := np.flatnonzero(log.counts.sum(0) == 0).tolist():
        names = join_names((repr(targets[target]) for target in unattacked), 3)
        notes.insert(0, f"Never attacked, and so estimated from the other targets: {names}.")
    rho = estimate.draw_prevention(log)
    statistics = [rho.mean(), *np.quantile(rho, INTERVAL_QUANTILES)]
    prevention = Prevention(*np.round(statistics, 12).tolist())
    horizon = options.horizon if len(drift.basis.forecast) else None
    mean_slope = Slope(float(fit.estimate.mean_slope), float(errors.mean_slope_variance**0.5))
    findings = write_findings(log, fit, mean_slope, is_estimated)
    findings += describe_assumptions(options._asdict(), horizon, prevention, drift.static_reason)
    hyperparameters = rho[:, None], draws.mean_slope[:, None], draws.nest_constant
    all_draws = Draws(split_by_term(draws), draws.gamma, *hyperparameters)
    z_spread, alpha_spread, drift_spread = fit.spreads.tolist()
    constant_spread = math.hypot(alpha_spread, drift_spread * np.linalg.norm(drift.basis.forecast))
    spreads = z_spread * bool(options.per_target), constant_spread * bool(options.constants)
    return TableFit(
        coefficients=pd.DataFrame(coefficients, terms.names),
        gamma=tabulate_gamma(log, gammas, mu, gamma_errors, mu_errors, is_estimated, bounds),
        utility=terms.tabulate_utility(coefficients["estimate"]),
        parameters=round(float(errors.parameter_count)),
        logit_test=None,
        notes=notes,
        ok=bool(fit.converged),
        method="pooled",
        mean_slope=mean_slope,
        dispersion=float(fit.dispersion),
        findings=findings,
        draws=all_draws.select_retained(draws.w.mean(1) < 0),
        prevention=prevention,
        horizon=horizon,
        attacks_per_period=float(log.counts.sum(1).sum() / exposure.sum()),
        target_spreads=TargetSpreads(*spreads),
        **build_common_fields(log, log.counts, fit.log_probs),
    )
