"""Validate the arguments of `fit`, and convert them to JSON-serializable values."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nljax import checks
from nljax.estimators.bounds import check_gamma_bounds
from nljax.hints import format_option
from nljax.tables.readers.columns import (
    COVERAGE,
    as_list,
    check_column_name,
    check_column_names,
    find_coverage_feature,
    is_coverage,
)
from nljax.tables.readers.header import normalize_name
from nljax.tables.readers.labels import format_label
from nljax.tables.readers.levels import Levels, get_indicator_names

DEFAULT_HORIZON, _MAX_HORIZON = 4, 10**4
"""In periods. The default is a month of weeks."""


class FitOptions(NamedTuple):
    """The arguments of `fit` that specify the model. The field names are stored in fit.json."""

    nests: str | dict[str, list[str]] | None
    shared: list[str]
    per_target: dict[str, Any]
    constants: bool | list[str]
    gamma: Any
    gamma_bounds: Sequence[float] | None
    offset: str | None = None
    detection: float | None = None
    prevention: float | None = None
    horizon: int = DEFAULT_HORIZON
    drift: bool = True

    @property
    def features(self) -> list[str]:
        return [*self.shared, *self.per_target]

    @property
    def utility_inputs(self) -> list[str]:
        return [*self.features, *as_list(self.offset)]

    @property
    def coverage_feature(self) -> str | None:
        return find_coverage_feature(self.features)

    def expand_levels(self, levels: Levels) -> "FitOptions":
        """Replace each categorical feature with an indicator for each level but the first."""
        per_target = self.per_target.items()
        return self._replace(
            shared=[k for name in self.shared for k in get_indicator_names(name, levels)],
            per_target={k: v for name, v in per_target for k in get_indicator_names(name, levels)},
        )

    def find_pooled_option(self) -> str | None:
        """The name of an option that is set, and that only a pooled fit supports."""
        is_set = {
            "detection": self.detection not in (None, 1),
            "prevention": bool(self.prevention),
            "horizon": self.horizon != DEFAULT_HORIZON,
        }
        return next(filter(is_set.get, is_set), None)


def check_options(coverage: Any, **arguments: Any) -> FitOptions:
    """`arguments` are the fields of `FitOptions`, and `coverage` is the column's name."""

    def check_features(argument: str, names: Any) -> list[str]:
        column = normalize_name(check_column_name("coverage", coverage))
        names = check_column_names(argument, names)
        return [COVERAGE if normalize_name(name) == column != COVERAGE else name for name in names]

    raw = FitOptions(**arguments)
    nests, gamma, offset, per_target = raw.nests, raw.gamma, raw.offset, arguments["per_target"]
    is_recursive = isinstance(nests, Mapping) and any(isinstance(nests[k], Mapping) for k in nests)
    if is_recursive or not isinstance(nests, str | Mapping | None):
        raise ValueError(
            "nests must name a column, or map each nest to a list of its members, which are "
            "targets or other nests."
        )
    rules = gamma.values() if isinstance(gamma, Mapping) else [1 if gamma is None else gamma]
    if not all(isinstance(rule, str) or np.asarray(rule).dtype.kind in "iuf" for rule in rules):
        raise ValueError("gamma must be a number, or map nests to numbers or to shared names.")
    if not isinstance(raw.drift, bool | np.bool_):
        raise ValueError(f"drift must be True or False, not a {type(raw.drift).__name__}.")
    if raw.shared is None and per_target is None:
        per_target = [COVERAGE]
    if not isinstance(per_target, Mapping):
        per_target = dict.fromkeys(check_column_names("per_target", per_target), True)
    features = check_features("per_target", list(per_target))
    options = FitOptions(
        nests=_make_serializable(nests),
        shared=_make_serializable(check_features("shared", raw.shared)),
        per_target=_make_serializable(dict(zip(features, per_target.values(), strict=True))),
        constants=_make_serializable(raw.constants),
        gamma=_make_serializable(gamma),
        gamma_bounds=_make_serializable(check_gamma_bounds(raw.gamma_bounds)),
        offset=None if offset is None else (offset := check_column_name("offset", offset)),
        detection=_check_fraction("detection", raw.detection),
        prevention=_check_fraction("prevention", raw.prevention),
        horizon=checks.check_count(format_option("horizon"), raw.horizon, maximum=_MAX_HORIZON),
        drift=bool(raw.drift),
    )
    if offset and (is_coverage(offset) or normalize_name(offset) == normalize_name(coverage)):
        raise ValueError("Coverage cannot be the offset; name it as shared or per target.")
    if len(set(map(normalize_name, options.utility_inputs))) < len(options.utility_inputs):
        raise ValueError("Name each feature once: as shared, per target or the offset.")
    return options


def check_columns(options: FitOptions, has_incidents: bool, **arguments: Any) -> dict[str, Any]:
    """The arguments of `fit` that name the table's columns, and give their units and format."""
    columns: dict[str, Any] = {"period": None}
    for key in ("target", "attacks", "coverage"):
        columns[key] = check_column_name(key, arguments[key])
    columns["incidents"] = has_incidents
    for key in ("period", "cluster"):
        names = check_column_names(key, arguments[key])
        columns[key] = names[0] if len(names) == 1 else names or None
    for key in ("available", "weights"):
        columns[key] = None if arguments[key] is None else check_column_name(key, arguments[key])
    if columns["period"] is None:
        raise ValueError("period must name at least one column.")
    if has_incidents and isinstance(columns["period"], list):
        option = format_option("period")
        raise ValueError(f"With incidents, {option} must be one column of first days.")

    categorical = check_column_names("categorical", arguments["categorical"])
    allowed = [*(name for name in options.features if not is_coverage(name)), columns["attacks"]]
    for name in categorical:
        if normalize_name(name) not in map(normalize_name, allowed):
            raise ValueError(
                f"{format_option('categorical')} lists {name!r}, which is neither a feature of the "
                "model nor its attacks; name it as shared or per target too."
            )
    scale, coverage = arguments["full_coverage"], columns["coverage"]
    if options.coverage_feature is None and (scale is not None or not is_coverage(coverage)):
        raise ValueError(f"The model leaves out {coverage!r}; name it as shared or per target.")
    if scale is not None:
        option = format_option("full_coverage")
        scale = float(checks.check_positive(option, checks.check_scalar(option, scale)))
    normalized = set(map(normalize_name, categorical))
    return columns | {
        "available": columns["available"] or "available",
        "categorical": [name for name in allowed if normalize_name(name) in normalized],
        "full_coverage": scale,
        "decimal": arguments["decimal"],
    }


def _check_fraction(name: str, value: Any) -> float | None:
    if value is None:
        return None
    option = format_option(name)
    if (fraction := float(checks.check_scalar(option, value))) > 1:
        raise ValueError(f"{option} must be a fraction from 0 to 1, but it is {fraction:g}.")
    return fraction


def _make_serializable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {format_label(key): _make_serializable(entry) for key, entry in value.items()}
    if hasattr(value, "tolist"):
        return _make_serializable(value.tolist())
    if value is None or isinstance(value, str | int | float):
        return value
    return list(map(_make_serializable, value)) if np.iterable(value) else format_label(value)
