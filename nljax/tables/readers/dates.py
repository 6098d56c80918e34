"""Parse date labels with pandas, keeping each label's UTC offset and resolution."""

import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Shaped

ISO_DATE_HINT = "write dates like 2026-01-31"

_DAY_AND_MONTH = re.compile(r"(?<![\d:./-])(\d\d?)[-./]\d\d?[-./]\d\d")
"""pandas takes `dayfirst` as a hint: it also swaps 2026-06-01, and never rejects 13/06/2026."""

_ISO_INTERVAL = re.compile(r"(\d{4}-\d\d-\d\d)/(\d{4}-\d\d-\d\d)")
"""pandas prints a weekly `Period` like this, but parses the second date as a time and an offset."""

_OFFSET_PREFIX = re.compile(r"(GMT|UTC)(?=[-+]\d)")
"""pandas inverts the sign of UTC+02:00, as POSIX does and exports do not."""

_UNPARSED = (pd.NaT, pd.NaT, pd.NaT)


class Timestamps(NamedTuple):
    """Each label as an interval of wall-clock time. All fields are NaT if it is not a date."""

    start: Shaped[np.ndarray, " labels"]
    end: Shaped[np.ndarray, " labels"]
    """Inclusive. The label 2026-06 ends in the last microsecond of June."""
    utc_offset: Shaped[np.ndarray, " labels"]
    """NaT for a naive label."""


def parse_timestamps(labels: Iterable[Any], day_first: bool = False) -> Timestamps:
    with warnings.catch_warnings(action="ignore"):  # `Period` warns that it drops the offset.
        rows = [_parse_label(str(label).strip(), day_first) for label in labels]
    start, end, offset = ([row[field] for row in rows] for field in range(3))
    return Timestamps(
        pd.DatetimeIndex(start).as_unit("us").to_numpy(),
        pd.DatetimeIndex(end).as_unit("us").to_numpy(),
        pd.TimedeltaIndex(offset).as_unit("us").to_numpy(),
    )


def parse_both_orders(labels: Sequence[Any] | pd.Index) -> list[Timestamps]:
    """Parse day-first and month-first, or only once if no label depends on the order."""
    has_order = any(_DAY_AND_MONTH.search(str(label)) for label in labels)
    return [parse_timestamps(labels, day_first) for day_first in (True, False)[: 1 + has_order]]


def parse_valid_orders(
    labels: Sequence[Any] | pd.Index, describe_row: Callable[[Any], str]
) -> list[Timestamps]:
    """Return a result for each day/month order under which every label is a date."""
    candidates = parse_both_orders(labels)
    if valid := [parsed for parsed in candidates if not np.isnat(parsed.start).any()]:
        return valid
    index = int(min((np.isnat(parsed.start) for parsed in candidates), key=np.sum).argmax())
    raise ValueError(
        f"{describe_row(index)} has {str(labels[index])!r} where a date is needed; {ISO_DATE_HINT} "
        "or 2026-01-31 08:30-05:00."
    )


def make_order_error(row: str, date: Any) -> ValueError:
    return ValueError(
        f"{row} has the date {date}, whose day or month may come first; {ISO_DATE_HINT}."
    )


def _parse_label(text: str, day_first: bool) -> tuple[Any, Any, Any]:
    if interval := _ISO_INTERVAL.fullmatch(text):
        first, last = (_parse_label(date, day_first) for date in interval.groups())
        return (first[0], last[1], pd.NaT) if first[0] <= last[1] else _UNPARSED
    text, day_and_month = _OFFSET_PREFIX.sub("", text), _DAY_AND_MONTH.search(text)
    try:
        period: Any = pd.Period(text)
        if day_and_month:
            timestamp: Any = pd.to_datetime(text, format="mixed", dayfirst=day_first)
        else:
            timestamp = pd.Timestamp(text)
    except (ValueError, OverflowError):
        return _UNPARSED
    if period is pd.NaT or period.year == 1:  # pandas' default when the text has no year.
        return _UNPARSED
    if day_and_month and int(day_and_month[1]) != (timestamp.day if day_first else timestamp.month):
        return _UNPARSED
    start = timestamp.tz_localize(None).as_unit("us")
    end = start if period.freqstr == "ns" else start.to_period(period.freq).end_time
    return start, end, timestamp.utcoffset()
