"""Render a study's result as netCDF, CSV, figures and console tables."""

import itertools
import math

import pandas as pd
import xarray as xr
from matplotlib.figure import Figure

import nljax as nl
from nljax.cli.output import encode_output, print_table
from nljax.escaping import escape_controls
from nljax.plot.series import CASE_DIMS

_MAX_PRINTED_LEVELS = 4
"""Per extra dimension: attacker, design, or one of the γ grid."""


def render_file(result: xr.Dataset, suffix: str) -> bytes:
    if suffix.endswith(".png"):
        return encode_output(_draw_figure(result, suffix), ".png")
    return encode_output(_build_frame(result) if suffix == ".csv" else result, suffix)


def _list_measures(result: xr.Dataset) -> list[str]:
    names = (str(name).removesuffix("_missing") for name in result)
    return [name for name in dict.fromkeys(names) if f"{name}_missing" in result]


def _build_frame(result: xr.Dataset) -> pd.DataFrame:
    """A per-entry measure such as `covered_w` is averaged into the rows of its parameter."""
    columns = result[["mse", "mse_stderr", "crlb", "squared_bias", "utility_error", "rho"]]
    for level in result.level.values:
        columns[f"quantile_{level:g}"] = result.error_quantile.sel(level=level, drop=True)
    columns.update(result[["failed", "non_rum", "on_bound"]])
    for name in _list_measures(result):
        if result[name].dims == result.failed.dims:
            columns.update(result[[name, f"{name}_stderr", f"{name}_missing"]])
        elif name.endswith("_w"):
            name = name.removesuffix("_w")
            arrays = (result[f"{name}_{parameter}"] for parameter in result.parameter.values)
            columns[name] = xr.concat([x.mean([x.dims[-1]]) for x in arrays], result.parameter)
    return columns.to_dataframe(result.mse.dims)


def _draw_figure(result: xr.Dataset, suffix: str) -> Figure:
    """Select the first level of each dimension that cannot be plotted, and name it in the title."""
    extra_dims = [str(name) for name in result.rho.dims]
    plot = {".intervals.png": nl.plot.intervals, ".estimates.png": nl.plot.estimates}.get(suffix)
    if plot is None and set(extra_dims) - set(CASE_DIMS):
        plot, dropped_dims = nl.plot.gamma_sweep, [dim for dim in extra_dims if dim in CASE_DIMS]
    else:
        plot, dropped_dims = plot or nl.plot.convergence, extra_dims[:-1]
    figure = plot(subset := result.isel(dict.fromkeys(dropped_dims, 0)))
    if dropped_dims:
        title = ", ".join(f"{name} {subset[name].item()}" for name in dropped_dims)
        figure.suptitle(f"only {escape_controls(title)}", parse_math=False, fontsize="medium")
    return figure


def print_errors(result: xr.Dataset, name: str) -> None:
    title = f"{name}: squared error as mean (median), {result.runs:,} runs a row"
    extra_dims = [str(dimension) for dimension in result.rho.dims]
    subset = result.isel({name: _subsample_levels(result.sizes[name]) for name in extra_dims})
    if set(extra_dims) - set(CASE_DIMS):
        subset = subset.sel(samples=[result.samples.max().item()])
    if subset.failed.size < result.failed.size:
        title += "; part of the grid"
    measures = [name for name in _list_measures(result) if result[name].dims == result.failed.dims]
    keys = ["estimator", "known_gamma", *extra_dims, "samples"]
    missing = [f"{name}_missing" for name in measures]
    subset = subset[["mse", "error_quantile", "failed", *measures, *missing]].sel(level=0.5)
    rows = subset.expand_dims([key for key in keys if key not in subset.dims]).stack(row=keys)
    groups = itertools.groupby(rows.row.values, lambda key: key[:2])
    for (estimator, known_gamma), group in groups:
        parameters = ["w", "c"] if known_gamma else ["w", "c", "gamma"]
        error_rows, mean_rows = [], []
        for key in group:
            labels = [level if isinstance(level, str) else f"{level:g}" for level in key[2:]]
            row = rows.sel(row=key, parameter=parameters)
            error_rows.append([*labels, *_format_errors(row)])
            mean_rows.append([*labels, *(_format_mean(row, name) for name in measures)])
        title += f"\n{escape_controls(estimator)}, γ {'known' if known_gamma else 'learned'}"
        print_table(title.lstrip(), [*extra_dims, "attacks", *parameters, "failed"], error_rows)
        if measures:
            print_table("and its measures' means", [*extra_dims, "attacks", *measures], mean_rows)
        title = ""


def _subsample_levels(level_count: int) -> slice:
    return slice(None, None, math.ceil((level_count - 1) / (_MAX_PRINTED_LEVELS - 1)) or 1)


def _format_errors(row: xr.Dataset) -> list[str]:
    pairs = zip(row.mse.values, row.error_quantile.values, strict=True)
    errors = ["-" if math.isnan(mean) else f"{mean:.1e} ({median:.1e})" for mean, median in pairs]
    return [*errors, f"{100 * row.failed.item():.3g}%"]


def _format_mean(row: xr.Dataset, measure: str) -> str:
    """The mean leaves out runs whose measure is NaN, so their share is shown beside it."""
    mean, missing = row[measure].item(), row[f"{measure}_missing"].item()
    text = "-" if math.isnan(mean) else f"{mean:.3g}"
    return f"{text} ({100 * missing:.3g}% missing)" if missing > 0 else text
