"""Estimate an attack log's model with partial pooling."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from nljax._backend.device import require_memory
from nljax.choice.nests import Nests
from nljax.estimators.bounds import GAMMA_BOUNDS
from nljax.estimators.pooling.drift import (
    MIN_PERIODS_PER_COSINE,
    DriftBasis,
    build_drift_basis,
    count_affordable_cosines,
)
from nljax.estimators.pooling.hierarchy import Periods
from nljax.estimators.pooling.log_fit import ModelOptions, PooledFit, fit_pooled
from nljax.estimators.pooling.pooled import count_cells
from nljax.estimators.pooling.prevention import sample_prevention
from nljax.hints import format_option
from nljax.progress import show_progress
from nljax.tables.fitting.attack_log import AttackLog
from nljax.tables.fitting.specification import GammaGroups
from nljax.tables.fitting.timeline import find_period_times
from nljax.tables.readers.columns import is_coverage

_FLOATS_PER_CELL = 64
"""A rough allowance for the number of a fit's largest arrays that are live at once."""

_OUTLIER_RATIO, _MAX_Z_SCORE = 30, 1e3
"""A difference beyond `_OUTLIER_RATIO` times the median is an outlier. At `_MAX_Z_SCORE`, any
coefficient distinguishable from 0 gives the target no share, and larger values stall the search."""


class _Drift(NamedTuple):
    basis: DriftBasis
    times: Float[np.ndarray, " K"] | None = None
    static_reason: str | None = None
    """Why the basis is empty, unless the user set `drift=False`."""


class PooledEstimate(NamedTuple):
    fit: PooledFit
    gammas: GammaGroups
    scales: dict[str, float]
    """Each shared feature's standard deviation before standardization."""
    drift: _Drift
    exposure: Float[np.ndarray, " K"]
    """The expected fraction of each period's attacks that are recorded."""

    def draw_prevention(self, log: AttackLog) -> Float[np.ndarray, " draws"]:
        fit, count = self.fit, len(self.fit.uncertainty.draws.w)
        if log.options.prevention is not None:
            return np.full(count, log.options.prevention)
        totals, effects = log.counts.sum(1), fit.period_effects._replace(exposure=self.exposure)
        return sample_prevention(totals, effects, self.drift.times, float(fit.dispersion), count)


def find_pooling_conflict(log: AttackLog) -> str | None:
    """The first requested option that the pooled model does not support."""
    options, per_target = log.requested_options, log.requested_options.per_target
    gammas = options.gamma.values() if isinstance(options.gamma, dict) else [options.gamma]
    conflicts = {
        "a model without coverage": options.coverage_feature is None,
        "a coefficient per target on another feature": not all(map(is_coverage, per_target)),
        "slopes at some targets only": any(subset is not True for subset in per_target.values()),
        "constants at some targets only": options.constants and options.constants is not True,
        "a γ that nests share": any(isinstance(gamma, str) for gamma in gammas),
        "other bounds on γ": options.gamma_bounds != list(GAMMA_BOUNDS),
        "an offset": options.offset is not None,
        "weights": log.sampling.by_period,
        "nests within nests": log.nests.parents,
    }
    return next((name for name, applies in conflicts.items() if applies), None)


def estimate_pooled(log: AttackLog, *, with_errors: bool = True) -> PooledEstimate:
    panel, options, nests = log.panel, log.options, log.nests.to_nests()
    log.reject_invalid_coverage()
    drift = _build_drift(log, nests)
    request = f"Pooling {nests.targets:,} targets over {len(log.counts):,} periods"
    cell_count = count_cells(len(log.counts), nests, 2 + len(drift.basis.forecast))
    require_memory(request, _FLOATS_PER_CELL * cell_count, "join periods or targets")

    is_available = panel.get_fittable_grid(log.available_rows)
    scales = {name: 1.0 for name in options.features if name != options.coverage_feature}
    features = np.empty((len(is_available), len(scales), nests.targets))
    for index, name in enumerate(scales):
        differences = panel.compute_differences(name, log.available_rows, log.counts)
        features[:, index], scales[name] = _standardize_feature(differences, is_available)
    coverage = panel.get_feature_grid(str(options.coverage_feature), log.available_rows)
    log_detection, is_recordable = _compute_log_detection(log, coverage, is_available)
    available = None if is_available.all() else is_available
    periods = Periods(coverage, features, available, drift.basis.logged, log_detection)

    gammas = GammaGroups.from_option(options.gamma, log.nests, log.nests)
    known_gamma, forecast = gammas.fixed_gamma[gammas.nest_group], drift.basis.forecast
    model = ModelOptions(known_gamma, bool(options.per_target), bool(options.constants), forecast)
    with show_progress(f"Pooling {nests.targets:,} targets", None):
        fit = fit_pooled(log.counts, periods, nests, model, log.sampling.clusters, with_errors)
    return PooledEstimate(fit, gammas, scales, drift, fit.period_effects.exposure * is_recordable)


def _build_drift(log: AttackLog, nests: Nests) -> _Drift:
    period_count, options = len(log.counts), log.options
    static = DriftBasis.build_static(period_count)
    if not options.drift:
        return _Drift(static)
    if not (max_count := count_affordable_cosines(period_count, nests)):
        return _Drift(static, None, "the log has too many periods; join them into longer ones")
    if (times := find_period_times(log.panel.periods.names)) is None:
        reason = "the periods have no order in time; name them by date, like 2026-01-31, or number"
        return _Drift(static, None, reason)
    if not options.constants:
        return _Drift(static, times, "the model has no constants")
    if len(np.unique(times)) < MIN_PERIODS_PER_COSINE:
        return _Drift(static, times, f"the log has fewer than {MIN_PERIODS_PER_COSINE} periods")
    return _Drift(build_drift_basis(times, log.counts.sum(1), options.horizon, max_count), times)


def _compute_log_detection(
    log: AttackLog, coverage: Float[np.ndarray, "K N"], is_available: Bool[np.ndarray, "K N"]
) -> tuple[Float[np.ndarray, "K N"] | None, Bool[np.ndarray, " K"]]:
    """log q, with q = detection + (1 − detection)·x, and the periods in which some q is above 0."""
    detection, panel = log.options.detection, log.panel
    if detection is None or detection == 1:
        return None, panel.get_available_grid(log.available_rows).any(1)
    probability = is_available * (detection + (1 - detection) * coverage.clip(0, 1))
    if (is_impossible := (probability == 0) & (log.counts > 0)).any():
        period, target = np.argwhere(is_impossible)[0].tolist()
        raise ValueError(
            f"Target {panel.targets[target]!r} has an attack in period "
            f"{panel.periods.get_name(period)!r}, when it had no coverage, so some attacks are "
            f"recorded without a patrol; correct that row, or set {format_option('detection')} "
            "above 0."
        )
    is_recordable = probability.any(1)
    with np.errstate(divide="ignore"):
        return np.log(np.where(is_recordable[:, None], probability, 1)), is_recordable


def _standardize_feature(
    values: Float[np.ndarray, "K N"], is_available: Bool[np.ndarray, "K N"]
) -> tuple[Float[np.ndarray, "K N"], float]:
    """Centre each period and divide by the standard deviation, which is returned too.

    The prior is in standardized units, so outliers are clipped before they can set the scale.
    """
    limit = _OUTLIER_RATIO * np.median(np.abs(values[values != 0]))
    clipped = np.clip(values, -limit, limit)
    mean = is_available * clipped.sum(1, keepdims=True) / is_available.sum(1, keepdims=True)
    scale = float(np.sqrt(((clipped - mean) ** 2).sum() / is_available.sum()))
    return np.clip((values - mean) / scale, -_MAX_Z_SCORE, _MAX_Z_SCORE), scale
