"""The time of each period, from its date or its number."""

import re

import numpy as np
import pandas as pd
from jaxtyping import Float

from nljax.estimators.pooling.drift import REFERENCE_LENGTH
from nljax.tables.readers.dates import parse_both_orders
from nljax.tables.readers.header import normalize_name

_DIGITS = re.compile(r"\d+")

_MIN_YEAR = 1900
"""In a label with several numbers, such as 2026-W05, only a leading year shows their order."""


def find_period_times(names: pd.Index) -> Float[np.ndarray, " K"] | None:
    """In periods since the first; None if the names have no unambiguous order.

    Of several columns, the one with dates gives the time. Numbers give only the order, since a step
    such as the one from 202612 to 202701 is no duration.
    """
    if names.nlevels > 1:
        columns = (names.get_level_values(level) for level in range(names.nlevels))
        dated = [c for c in columns if _parse_numbers(c) is None and _parse_dates(c)]
        return _choose_times(_parse_dates(dated[0])) if len(dated) == 1 else None
    if (numbers := _parse_numbers(names)) is None:
        return _choose_times(_parse_dates(names) or _parse_numbered_labels(names))
    if (numbers % 1 == 0).all():
        return _compute_ranks(numbers)
    as_labels = _parse_numbered_labels(names)  # 2026.10 and 01.2026 may be months.
    return _choose_times([_compute_ranks(numbers), *as_labels]) if as_labels else None


def _choose_times(candidates: list[np.ndarray]) -> Float[np.ndarray, " K"] | None:
    if len(candidates) < 2:
        return candidates[0] if candidates else None
    ranks, *others = map(_compute_ranks, candidates)
    return ranks if all((ranks == other).all() for other in others) else None


def _compute_ranks(values: np.ndarray) -> Float[np.ndarray, " K"]:
    return np.unique(values, axis=0, return_inverse=True)[1].astype(float)


def _parse_numbers(names: pd.Index) -> Float[np.ndarray, " K"] | None:
    numbers = np.asarray(pd.to_numeric(names, errors="coerce"), float)
    return numbers if np.isfinite(numbers).all() else None


def _parse_dates(names: pd.Index) -> list[np.ndarray]:
    """Candidate times for each day/month order under which every name is a date."""
    if all(np.isnat(parsed.start[0]) for parsed in parse_both_orders(names[:1])):
        return []
    starts = (parsed.start for parsed in parse_both_orders(names))
    return [_count_periods(start) for start in starts if not np.isnat(start).any()]


def _count_periods(starts: np.ndarray) -> Float[np.ndarray, " K"]:
    """A gap counts for at most `REFERENCE_LENGTH`, so that a mistyped year cannot dominate."""
    distinct, index = np.unique(starts, return_inverse=True)
    steps = np.diff(distinct).astype(float)
    steps = np.minimum(steps / np.median(steps), REFERENCE_LENGTH) if len(steps) else steps
    return np.append(0, steps.cumsum())[index]


def _parse_numbered_labels(names: pd.Index) -> list[np.ndarray]:
    """Labels such as "week 7" or "2026-W05", which differ only in their numbers."""
    labels = list(map(normalize_name, names))
    if len({_DIGITS.sub("0", label).replace(" ", "") for label in labels}) > 1:
        return []
    numbers = np.array([list(map(float, _DIGITS.findall(label))) for label in labels])
    varying = numbers[:, (numbers != numbers[0]).any(0)]
    is_ordered = varying.shape[1] == 1 or (varying.size and varying[:, 0].min() >= _MIN_YEAR)
    return [_compute_ranks(varying)] if is_ordered else []
