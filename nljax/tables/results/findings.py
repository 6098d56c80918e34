"""The conclusions of a pooled fit, as sentences for its report."""

import numpy as np
from jaxtyping import Bool

from nljax.estimators.pooling.hierarchy import MEAN_SLOPE_PRIOR
from nljax.estimators.pooling.log_fit import PooledFit
from nljax.hints import format_option
from nljax.tables.advice.assumptions import ATTRACTION_MESSAGE, Slope, shows_clear_deterrence
from nljax.tables.fitting.attack_log import AttackLog
from nljax.tables.fitting.draws import INTERVAL_QUANTILES, MIN_DETERRED_FRACTION

_CONFIDENCE_LEVEL, _COVERAGE_INCREMENT = 0.95, 0.1

_MIN_VARIANCE_REDUCTION = 0.5
"""The log determines a parameter if it removes at least this fraction of the prior variance."""

_MAX_RELATIVE_STD = 1 / 3
"""The mean slope is undetermined if its s.d. exceeds this fraction of it and of the prior s.d."""

_MAX_POISSON_DISPERSION = 1.25
"""Below this the dispersion widens the standard errors by under an eighth."""


def write_findings(
    log: AttackLog, fit: PooledFit, mean_slope: Slope, is_estimated: Bool[np.ndarray, " G"]
) -> list[str]:
    errors, (slope, stderr) = fit.uncertainty, mean_slope
    lines = [_describe_deterrence(log, fit)]
    lines.append(f"The mean slope of utility on coverage is {slope:.2f} ± {stderr:.2f}.")
    if log.options.detection is None and not shows_clear_deterrence(mean_slope):
        lines.append(
            "Attacks that only patrols record would give such a slope too, so a plan needs "
            f"{format_option('detection')}: the fraction of attacks that are recorded without a "
            "patrol."
        )

    slopes = errors.draws.w.mean(1)
    if slopes.std() > _MAX_RELATIVE_STD * max(MEAN_SLOPE_PRIOR.deviation, abs(slopes.mean())):
        lines.append(
            "This log barely determines the slopes, so they depend largely on nljax's prior. A "
            "constant roster never determines them: vary each target's coverage from period to "
            "period, ideally at random."
        )
    elif log.options.per_target and errors.slopes_determined < _MIN_VARIANCE_REDUCTION:
        lines.append("The log determines the mean slope, but barely how targets' slopes differ.")
    elif log.options.per_target:
        lines.append("The log determines each target's slope.")

    if nest_count := int(is_estimated.sum()):
        count = int((is_estimated & (errors.gamma_determined >= _MIN_VARIANCE_REDUCTION)).sum())
        verb = f"determines γ in {count} of {nest_count} nests" if count else "does not determine γ"
        prior = f"; {'elsewhere ' * bool(count)}it depends largely on the prior"
        caveat = prior if count < nest_count else ""
        lines.append(f"The log {verb}, which says how readily attacks move within a nest{caveat}.")

    dispersion = f"chance would (dispersion {fit.dispersion:.2f})"
    if fit.dispersion < _MAX_POISSON_DISPERSION:
        return [*lines, f"The counts vary about as {dispersion}."]
    return [*lines, f"The counts vary more than {dispersion}, and the error bars allow for that."]


def _describe_deterrence(log: AttackLog, fit: PooledFit) -> str:
    """By ∂log D/∂x = w·(γ − (γ − 1)·D(t|τ) − D), averaged over targets with their shares D."""
    nest, draws = np.array(log.nests.index), fit.uncertainty.draws
    gamma = draws.gamma[:, nest]
    share = log.counts.sum(1) @ np.exp(fit.log_probs) / log.counts.sum() + 1e-300
    conditional_share = share / np.bincount(nest, share)[nest]
    response = (draws.w * (gamma - (gamma - 1) * conditional_share - share)) @ share
    quantiles = np.quantile(response, [0.5, *INTERVAL_QUANTILES])
    median, low, high = np.expm1(_COVERAGE_INCREMENT * quantiles)
    effect = (
        f"Ten more points of coverage change a typical target's share of attacks by {median:+.0%} "
        f"(90% interval {low:+.0%} to {high:+.0%})."
    )
    probability = (draws.w.mean(1) < 0).mean()
    if probability < MIN_DETERRED_FRACTION:
        return f"{ATTRACTION_MESSAGE} {effect}"
    percentage = "over 99%" if probability > 0.99 else f"{probability:.0%}"
    subject = "Coverage" if probability >= _CONFIDENCE_LEVEL else "It is not certain that coverage"
    return f"{subject} deters: the probability that it does is {percentage}. {effect}"
