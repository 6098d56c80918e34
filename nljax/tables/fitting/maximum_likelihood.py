"""Estimate an attack log's model by maximum likelihood."""

from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from nljax.choice.tree import Tree
from nljax.estimators.bounds import check_gamma_bounds
from nljax.estimators.fit import Status
from nljax.estimators.linear import LinearFit, LinearUtility, Periods, fit_linear
from nljax.estimators.maximum import find_never_attacked
from nljax.estimators.problem import MAX_SCORE
from nljax.tables.fitting.attack_log import AttackLog
from nljax.tables.fitting.diagnostics import require_maximum
from nljax.tables.fitting.specification import GammaGroups, UtilityTerms

_MAX_COEFFICIENTS = 1000

_OUTLIER_RATIO = 1e4
"""A feature's values beyond this multiple of its largest attacked one do not set its scale. The
information matrix holds its square, which leaves the other values half of their digits."""


class LikelihoodEstimate(NamedTuple):
    fit: LinearFit
    terms: UtilityTerms
    gammas: GammaGroups
    is_fitted: Bool[np.ndarray, " N"]
    """False for a target that has a constant and no attack."""
    fitted_indices: Int[np.ndarray, " fitted"]
    """The indices in `terms.names` of the fitted targets' coefficients."""
    scales: Float[np.ndarray, " coefficients"]
    """The divisor of each coefficient's feature in `fit`."""
    coefficients: Float[np.ndarray, " coefficients"]
    """In the features' original units. Those not fitted are −∞ for a constant, and else NaN."""
    mu: Float[np.ndarray, " groups"]
    utility: pd.DataFrame
    weakly_identified: str

    @property
    def is_converged(self) -> bool:
        return bool(self.fit.optimum.status != Status.NOT_CONVERGED)


def estimate_mle(log: AttackLog) -> LikelihoodEstimate:
    panel, options, is_attacked = log.panel, log.options, ~find_never_attacked(log.counts)
    terms = UtilityTerms.from_options(options, panel.targets, is_attacked)
    if not 0 < len(terms.names) <= _MAX_COEFFICIENTS:
        raise ValueError(
            f"The model has {len(terms.names):,} coefficients, and maximum likelihood takes 1 to "
            f"{_MAX_COEFFICIENTS:,} from a table; a pooled fit takes more."
        )
    # The best constant for a target that is never attacked is −∞, which removes it from the model.
    is_fitted = is_attacked | (terms.indices[-1] < 0)
    if is_fitted.sum() < 2:
        raise ValueError(
            f"Only target {panel.targets[is_fitted.argmax()]!r} was ever attacked, so the "
            "likelihood has no maximum; add data."
        )
    gammas = GammaGroups.from_option(options.gamma, log.nests, log.nests.select_targets(is_fitted))
    model, fitted_indices = _build_model(terms, log.nests, gammas, is_fitted)
    counts, periods, scales = _build_observations(log, terms, is_fitted)
    bounds = check_gamma_bounds(options.gamma_bounds)
    fit = fit_linear(model, counts, periods, gammas.fixed_gamma, bounds, log.sampling)

    names = [repr(terms.names[k]) for k in fitted_indices]
    weakly_identified = require_maximum(fit, names + [f"the gamma of {n!r}" for n in gammas.names])
    beta, mu = np.split(np.asarray(fit.optimum.model_params), [len(fitted_indices)])
    coefficients = np.full(len(terms.names), np.nan)
    coefficients[fitted_indices] = beta / scales[fitted_indices]
    coefficients[terms.indices[-1, ~is_fitted]] = -np.inf
    utility = terms.tabulate_utility(np.nan_to_num(coefficients, neginf=-np.inf))
    if options.offset is not None:
        utility.insert(len(terms.features), options.offset, 1.0)
    layout = terms, gammas, is_fitted, fitted_indices, scales
    return LikelihoodEstimate(fit, *layout, coefficients, mu, utility, weakly_identified)


def _build_model(
    terms: UtilityTerms, nests: Tree, gammas: GammaGroups, is_fitted: Bool[np.ndarray, " N"]
) -> tuple[LinearUtility, np.ndarray]:
    """The model of the fitted targets, and the indices of its coefficients in `terms.names`."""
    indices, fitted_nests = terms.indices[:, is_fitted], nests.select_targets(is_fitted)
    fitted_indices = np.unique(indices[indices >= 0])
    if not fitted_indices.size:
        raise ValueError("Only targets that were never attacked have a coefficient; add a feature.")
    group_by_label = dict(zip(nests.labels, gammas.nest_group, strict=True))
    nest_group = np.array([group_by_label[label] for label in fitted_nests.labels])
    indices = np.where(indices >= 0, np.searchsorted(fitted_indices, indices), -1)
    coefficients, mu = np.zeros(len(fitted_indices)), np.ones(len(gammas.names))
    return LinearUtility(coefficients, mu, indices, nest_group, fitted_nests), fitted_indices


def _build_observations(
    log: AttackLog, terms: UtilityTerms, is_fitted: Bool[np.ndarray, " N"]
) -> tuple[jax.Array, Periods, Float[np.ndarray, " coefficients"]]:
    """The fitted targets' counts and periods on the device, and each coefficient's feature scale.

    Features are scaled to a magnitude of 1, except for outliers.
    """
    panel, scales = log.panel, np.ones(len(terms.names))
    rows = log.available_rows & is_fitted[panel.target]
    features = np.empty((len(log.counts), len(terms.features), len(panel.targets)))
    for index, name in enumerate(terms.features):
        has_coefficient, is_shared = terms.indices[index] >= 0, name in log.options.shared
        raw = panel.get_feature_grid(name, rows & has_coefficient[panel.target])
        values = panel.compute_differences(name, rows, log.counts) if is_shared else raw
        axis = None if is_shared else 0
        scale = np.abs(values).max(axis) * np.ones(len(panel.targets))
        attacked_scale = np.abs(raw).max(axis, where=log.counts > 0, initial=0)
        has_outliers = (attacked_scale > 0) & (scale / _OUTLIER_RATIO > attacked_scale)
        scale = np.where(has_outliers, attacked_scale, scale)
        scale[scale == 0] = 1
        with np.errstate(over="ignore"):
            features[:, index] = (values / scale).clip(-MAX_SCORE, MAX_SCORE)
        scales[terms.indices[index, has_coefficient]] = scale[has_coefficient]
    targets, name = slice(None) if is_fitted.all() else is_fitted, log.options.offset
    offset = None if name is None else panel.get_feature_grid(name, rows)[:, targets]
    periods = Periods(features[..., targets], panel.get_fittable_grid(rows, targets), offset)
    return jax.device_put(log.counts[:, targets]), jax.device_put(periods), scales
