"""Assign timestamps to the periods of a patrol table."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Int, Shaped

from nljax.tables.readers.dates import Timestamps, parse_timestamps

OUTSIDE, TOO_COARSE, UNKNOWN_ZONE, REPEATED_HOUR = -1, -2, -3, -4
"""Error codes that `assign_periods` returns instead of a period index."""

_MAX_STEP_RATIO = 1.5
"""A step between starts above this multiple of the median step means that periods are missing."""

_MAX_UTC_OFFSET = np.timedelta64(14, "h")
"""The largest offset of any time zone."""

_ZERO_OFFSET_ZONES = ("Europe/London", "Atlantic/Azores", "Africa/Casablanca")
"""Zones whose offset is zero for part of the year. Dublin and Lisbon change when London does."""

_DST_SHIFT = np.timedelta64(1, "h")
_ZERO = np.timedelta64(0, "us")

_MIN_MONTH_STARTS = 3
"""Three distinct dates all fall on the first of a month by a chance of about 1 in 28,000."""


def resolve_dates(dates: Timestamps, times: list[str]) -> Timestamps:
    """Combine calendar `dates` with `times`. A column with times of day is unchanged.

    A typed column stores a date as midnight and a month as its first day, so only the whole column
    shows its resolution. A time that is empty or invalid leaves the whole day.
    """
    starts = pd.DatetimeIndex(dates.start)
    if not starts.is_normalized:
        return dates
    is_monthly = (starts.day == 1).all() and starts.nunique() >= _MIN_MONTH_STARTS
    ends = np.maximum(dates.end, starts.to_period("M" if is_monthly else "D").end_time.to_numpy())
    days = Timestamps(dates.start, ends, np.full_like(dates.utc_offset, "NaT"))
    pairs = zip(starts.strftime("%Y-%m-%d"), times, strict=True)
    timed = parse_timestamps(f"{day} {time}" if time else "" for day, time in pairs)
    is_day = dates.end - dates.start < np.timedelta64(1, "D")
    has_time = is_day & (timed.start.astype("M8[D]") == dates.start)
    return Timestamps(*(np.where(has_time, *fields) for fields in zip(timed, days, strict=True)))


def assign_periods(timestamps: Timestamps, periods: Timestamps) -> Int[np.ndarray, " labels"]:
    """Return the index of the period that contains each timestamp, or a negative error code.

    Instants are compared if both have a UTC offset, and wall-clock times otherwise.
    """
    start, end, offset = timestamps
    is_naive, has_naive_periods = np.isnat(offset), np.isnat(periods.utc_offset).all()
    starts = pd.DatetimeIndex(periods.start)
    bounds = _compute_bounds(starts, np.zeros_like(periods.utc_offset))
    indices = _find_intervals(start, end, *bounds)
    indices[np.isin(indices, np.flatnonzero(starts.duplicated(keep=False)))] = REPEATED_HOUR

    # UTC says nothing about local time, so the period must be the same under every offset.
    if has_naive_periods:
        needs_zone = _is_utc(timestamps)
    else:
        needs_zone = is_naive & (_is_utc(periods).any() and not starts.is_normalized)
    widened = _find_intervals(start - _MAX_UTC_OFFSET, end + _MAX_UTC_OFFSET, *bounds)
    indices[needs_zone & (indices != TOO_COARSE) & (widened != indices)] = UNKNOWN_ZONE
    if has_naive_periods:
        return indices
    bounds = _compute_bounds(starts, periods.utc_offset)
    by_instant = _find_intervals(start - offset, end - offset, *bounds)
    # A period with no successor is an hour longer if daylight-saving time ends within it.
    in_extra_hour = (by_instant == OUTSIDE) & (
        periods.utc_offset[np.maximum(indices, 0)] - offset == _DST_SHIFT
    )
    return np.where(is_naive | in_extra_hour, indices, by_instant)


def _is_utc(timestamps: Timestamps) -> Bool[np.ndarray, " labels"]:
    """A zero offset is local time only if the column follows one zone's daylight-saving changes."""
    is_zero, is_aware = timestamps.utc_offset == _ZERO, ~np.isnat(timestamps.utc_offset)
    if not is_zero.any() or is_zero[is_aware].all():
        return is_zero
    wall_times = timestamps.start[is_aware]
    instants = pd.DatetimeIndex(wall_times - timestamps.utc_offset[is_aware], tz="UTC")
    is_local = any(
        (instants.tz_convert(zone).tz_localize(None) == wall_times).all()
        for zone in _ZERO_OFFSET_ZONES
    )
    return is_zero & (not is_local)


def _compute_bounds(
    starts: pd.DatetimeIndex, offsets: Shaped[np.ndarray, " K"]
) -> tuple[Shaped[np.ndarray, " K"], Shaped[np.ndarray, " K"]]:
    """Return each period's start and exclusive end, less its offset.

    A period ends at the next start. The last one, and one before a gap, has the median length.
    """
    instants = starts.to_numpy() - offsets
    if len(starts) == 1:
        return instants, np.array(["9999-12-31"], instants.dtype)
    order = instants.argsort(kind="stable")
    starts = starts[order]
    is_monthly = len(set(starts.day)) == 1 and starts.is_normalized
    steps = pd.Series(12 * starts.year + starts.month if is_monthly else starts).diff().dropna()
    median: Any = steps.quantile(0.5, interpolation="lower")
    length = pd.DateOffset(months=int(median)) if is_monthly else median
    ends = (starts + length).to_numpy() - offsets[order]
    is_contiguous = steps.to_numpy() <= _MAX_STEP_RATIO * median
    ends[:-1] = np.where(is_contiguous, instants[order][1:], ends[:-1])
    return instants, ends[order.argsort()]


def _find_intervals(
    first: Shaped[np.ndarray, " labels"],
    last: Shaped[np.ndarray, " labels"],
    starts: Shaped[np.ndarray, " K"],
    ends: Shaped[np.ndarray, " K"],
) -> Int[np.ndarray, " labels"]:
    """Return the index of the interval [start, end) that contains all of [first, last]."""
    order, edges = starts.argsort(kind="stable"), np.union1d(starts, ends)
    latest = order[starts[order].searchsorted(first, "right") - 1]
    is_inside = (starts[latest] <= first) & (first < ends[latest])
    spans_edge = edges.searchsorted(first, "right") != edges.searchsorted(last, "right")
    return np.where(spans_edge, TOO_COARSE, np.where(is_inside, latest, OUTSIDE))
