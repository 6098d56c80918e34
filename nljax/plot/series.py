"""The series of a study's figure: each estimator, at each level of one extra dimension."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import xarray as xr
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from nljax.plot import style

_MAX_LABELED_SERIES = 12
"""Above this count, the series of an estimator are thin and share one colour and one label."""

CASE_DIMS = ("attacker", "design")
"""The extra dimensions that do not belong to a γ grid."""


class Series(NamedTuple):
    label: str
    line_style: dict[str, Any]
    indexers: dict[str, int]


def get_extra_dims(result: xr.Dataset) -> list[str]:
    """Return the dimensions of attackers, designs and the γ grid."""
    return [str(name) for name in result.failed.dims if name not in style.CORE_DIMS]


def require_one_extra_dim(result: xr.Dataset, plot_name: str) -> xr.Dataset:
    """Drop extra dimensions of size 1, and raise if more than one remains."""
    result = result.squeeze([name for name in get_extra_dims(result) if result.sizes[name] == 1])
    if len(extra_dims := get_extra_dims(result)) > 1:
        raise ValueError(
            f"{plot_name} draws one extra dimension as lines, but this study has "
            f"{' and '.join(extra_dims)}; choose with result.sel({extra_dims[0]}=...)."
        )
    return style.restore_dimensions(result)


def list_series(result: xr.Dataset) -> list[Series]:
    names, get_style = [str(name) for name in result.estimator.values], style.get_series_style
    if not (extra_dims := get_extra_dims(result)):
        return [Series(name, get_style(i), {"estimator": i}) for i, name in enumerate(names)]
    (dimension,), series = extra_dims, []
    levels = result[dimension].values
    for i, name in enumerate(names):
        for j, level in enumerate(levels):
            indexers = {"estimator": i, dimension: j}
            if len(names) * len(levels) > _MAX_LABELED_SERIES:
                thin_style = get_style(i) | {"linewidth": 0.6, "alpha": 0.6, "markersize": 2}
                series.append(Series(f"{name}, each {dimension}", thin_style, indexers))
            else:
                label = f"{name}, " * (len(names) > 1) + _format_level(dimension, level)
                series.append(Series(label, get_style(len(series)), indexers))
    return series


def build_handles(series: Sequence[Series], suffix: str = "") -> list[Any]:
    styles = {label + suffix: line_style for label, line_style, _ in series}
    return [Line2D([], [], label=label, **line_style) for label, line_style in styles.items()]


def set_samples_axis(ax: Axes, result: xr.Dataset) -> None:
    ax.set(xscale="log", xlabel="attacks per coverage")
    ax.set_xlim(result.samples.values[0] / 1.5, result.samples.values[-1] * 1.5)
    ax.grid(color=style.GRID_COLOR)


def split_by_parameter(result: xr.Dataset) -> dict[str, tuple[str, xr.Dataset]]:
    """Map each estimated parameter to its title and data. For w and c, prefer γ known."""
    views = {}
    for name in map(str, result.parameter.values):
        view = result.isel(known_gamma=0 if name == "gamma" else -1).sel(parameter=name)
        if name != "gamma":
            views[name] = f"{name}, with γ {'known' if view.known_gamma else 'learned'}", view
        elif not view.known_gamma:
            views[name] = "γ", view
    return views


def _format_level(dimension: str, level: Any) -> str:
    if isinstance(level, str):
        return level
    if dimension.startswith("gamma"):
        return f"{style.format_dimension(dimension)} = {level:g}"
    return f"{dimension} {level}"
