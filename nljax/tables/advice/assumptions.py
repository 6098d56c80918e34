"""What a plan assumes about drift, detection and prevention, and whether the log supports it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from scipy.special import ndtr

from nljax.hints import format_hint, format_option
from nljax.tables.fitting.draws import MIN_DETERRED_FRACTION

_CLEAR_SLOPE, _MIN_CLEAR_PROBABILITY = -1.0, 0.1
"""Without `detection`, P(mean slope < `_CLEAR_SLOPE`) must be at least `_MIN_CLEAR_PROBABILITY`.
Attacks that only patrols record make the slope look positive or weak, which this rules out."""

ATTRACTION_MESSAGE = (
    "This log says that coverage attracts attacks. Most likely patrols followed the attacks, or "
    "attacks were recorded only where someone patrolled."
)

DETERRENCE_ASSUMPTION = (
    "The plan assumes that coverage deters attacks, except at a target where the log gives strong "
    "evidence of the opposite."
)


class Slope(NamedTuple):
    estimate: float
    stderr: float


class Prevention(NamedTuple):
    """The fraction of deterred attacks that do not happen, with its 90% interval."""

    estimate: float
    low: float
    high: float


def shows_clear_deterrence(mean_slope: Slope) -> bool:
    probability = ndtr((_CLEAR_SLOPE - mean_slope.estimate) / mean_slope.stderr)
    return bool(probability >= _MIN_CLEAR_PROBABILITY)


def require_deterrence(
    deterred_fraction: float, mean_slope: Slope | None, detection: float | None
) -> None:
    """`mean_slope` is None for a fit that cannot allow for unrecorded attacks."""
    is_attracting = deterred_fraction < MIN_DETERRED_FRACTION
    override = format_hint(library="pass deterrence=False", command="add --no-deterrence")
    override_hint = f"If coverage truly attracts attacks, {override}."
    detection_hint = (
        "So no plan is made yet. Of ten attacks at a target with no patrol, how many would reach "
        f"your log? Fit again with {format_option('detection')} set to that fraction: 1 if all "
        "would, as with thefts that victims report, or 0 if only patrols find them, as with snares."
    )
    if mean_slope is None or detection is not None:
        if is_attracting:
            raise ValueError(
                f"{ATTRACTION_MESSAGE} So no plan is made: collect a log in which coverage varies "
                f"at random, and attacks are reported wherever they happen. {override_hint}"
            )
    elif is_attracting:
        raise ValueError(f"{ATTRACTION_MESSAGE} {detection_hint} {override_hint}")
    elif not shows_clear_deterrence(mean_slope):
        raise ValueError(
            "This log cannot show that coverage deters: its effect looks weak, as it also would if "
            f"patrols recorded attacks that go unnoticed elsewhere. {detection_hint}"
        )


def describe_assumptions(
    options: Mapping[str, Any],
    horizon: int | None,
    prevention: Prevention | None,
    static_reason: str | None = None,
) -> list[str]:
    """`horizon` is None if the fit has no drift, and `static_reason` may say why."""
    return [
        _describe_drift(horizon, static_reason),
        _describe_detection(options.get("detection")),
        _describe_prevention(prevention, is_stated=options.get("prevention") is not None),
    ]


def _describe_drift(horizon: int | None, static_reason: str | None) -> str:
    if horizon is None:
        reason = f", since {static_reason}" if static_reason else ""
        return f"Each target's risk is taken to be constant{reason}."
    periods = f"{horizon:,} periods" if horizon > 1 else "period"
    return f"Each target's risk may drift, and a plan is for its forecast over the next {periods}."


def _describe_detection(detection: float | None) -> str:
    if detection is None or detection == 1:
        return "Every attack is taken to be recorded, whether or not a patrol was there."
    return f"Patrols record every attack they meet, and {detection:.0%} of the others are recorded."


def _describe_prevention(prevention: Prevention | None, is_stated: bool) -> str:
    if prevention is None or (is_stated and prevention.estimate == 0):
        return "A deterred attack is taken to move to another target, so their number is fixed."
    share = f"{prevention.estimate:.0%} of deterred attacks"
    if is_stated:
        return f"As stated, {share} do not happen, and any others move to another target."
    if prevention.low == 0 and prevention.high == 1:
        return (
            "The log cannot tell whether a deterred attack moves to another target or does not "
            "happen, so a plan allows for both."
        )
    return (
        f"About {share} do not happen (90% interval {prevention.low:.0%} to "
        f"{prevention.high:.0%}), and any others move to another target."
    )
