"""Validate the arguments that name columns."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nljax.tables.readers.header import normalize_name

COVERAGE = "coverage"


def is_coverage(feature: Any) -> bool:
    return normalize_name(feature) == COVERAGE


def find_coverage_feature(features: Sequence[str]) -> str | None:
    return next(filter(is_coverage, features), None)


def as_list(names: Any) -> list[Any]:
    if names is None or isinstance(names, str) or not np.iterable(names):
        return [] if names is None else [names]
    return list(names)


def check_column_name(argument: str, value: Any) -> str:
    if not isinstance(value, str | int | np.integer) or isinstance(value, bool):
        raise ValueError(f"{argument} must be a column's name, not a {type(value).__name__}.")
    return str(value)


def check_column_names(argument: str, value: Any) -> list[str]:
    if isinstance(value, Mapping):
        hint = "; for a coefficient that is fixed at 1, use offset" * (argument == "shared")
        raise ValueError(f"{argument} must list the names of columns, not map them{hint}.")
    if getattr(value, "dtype", np.dtype(object)).kind not in "OUT":
        raise ValueError(f"{argument} must list the names of columns, not hold a column's values.")
    return [check_column_name(f"Each entry of {argument}", name) for name in as_list(value)]
