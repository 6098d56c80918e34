"""Convert the statistics of finished points to xarray variables."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Int

from nljax.montecarlo.runner import Results
from nljax.montecarlo.summary import QUANTILE_LEVELS, Record
from nljax.montecarlo.workers import get_versions

FORMAT_VERSION = 1

Arrays = dict[str, np.ndarray]
"""By the name of their variable."""

Descriptions = dict[str, tuple[list[str], str]]
"""Each variable's dimensions after the grid's, and its description."""

RUNS_HELD: Descriptions = {"runs_held": ([], "runs that an unfinished, outdated checkpoint holds")}


def check_measure(name: Any, value: Any) -> Array:
    if not isinstance(name, str) or not re.fullmatch(r"\w([^/\n]*\S)?", name):
        raise ValueError(f"A measure needs a name that netCDF can hold, like 'bias', not {name!r}.")
    try:
        array = jnp.asarray(float(value) if type(value) is int and abs(value) > 2**53 else value)
    except (TypeError, ValueError):
        array = None
    if array is None or not jnp.isdtype(array.dtype, ("bool", "integral", "real floating")):
        raise ValueError(
            f"The measure {name!r} must be a real number or an array of them, not {value!r:.60}."
        )
    return array


def build_record(measures: Mapping[str, Any], keep: bool, rank: int = 0) -> Record:
    """The record for `describe_measure`'s variables. A scalar measure has `rank` axes."""
    scalars = {name: values for name, values in measures.items() if values.ndim == rank}
    return Record(moments=dict(measures), fine=scalars, kept=dict(measures) if keep else {})


def get_ranks(layouts: Iterable[Mapping[str, Any]]) -> dict[str, int]:
    """Each measure's number of axes, from its shapes at each kind of point that has it."""
    ranks: dict[str, int] = {}
    for layout in layouts:
        for measure, values in layout.items():
            if ranks.setdefault(measure, values.ndim) != values.ndim:
                raise ValueError(f"The measure {measure!r} must have as many axes at every point.")
    return ranks


def describe_measure(measure: str, axes: list[str], keep: bool) -> Descriptions:
    variables = {
        measure: (axes, "mean over the runs in which it is not NaN"),
        f"{measure}_stderr": (axes, "Monte Carlo standard error of the mean"),
        f"{measure}_sd": (axes, "standard deviation over runs"),
        f"{measure}_missing": (axes, "share of runs with NaN"),
    }
    if not axes:
        variables[f"{measure}_quantile"] = ["level"], "quantile over runs"
    if keep:
        variables[f"{measure}_runs"] = ["kept", *axes], "value in each of the first runs"
    return variables


def name_axes(measure: str, rank: int) -> list[str]:
    return [f"{measure}_entry"] if rank == 1 else [f"{measure}_entry_{i}" for i in range(rank)]


def reserve_names(used_names: set[str], measure: str, names: Iterable[str]) -> None:
    """Add the `names` of a measure's variables to `used_names`, and reject any collision."""
    if collisions := used_names.intersection(names):
        raise ValueError(
            f"The measure {measure!r} needs the name {min(collisions)!r}, which the result already "
            "uses; rename the measure."
        )
    used_names.update(names)


def get_measure_arrays(measure: str, statistics: Record, layout: Record, runs: Any) -> Arrays:
    """The variables of `measure`, except its kept runs. `runs` has each point's run count."""
    moments = statistics.moments[measure]
    runs = np.where(runs > 0, runs, np.nan).reshape(-1, *[1] * (moments.counts.ndim - 1))
    values = {
        measure: moments.mean,
        f"{measure}_stderr": moments.stderr,
        f"{measure}_sd": moments.sd,
        f"{measure}_missing": (runs - moments.counts) / runs,
    }
    if (quantiles := statistics.fine.get(measure)) is not None:
        is_integer = layout.fine[measure].dtype.kind in "biu"
        values[f"{measure}_quantile"] = quantiles.round() if is_integer else quantiles
    return values


def concatenate_padded(arrays: Sequence[Any]) -> np.ndarray:
    """Concatenate on the first axis, and pad the other axes with NaN to a common length."""
    shapes = np.array([np.shape(x)[1:] for x in arrays], int).reshape(len(arrays), -1)
    if (shapes == shapes[0]).all():
        return np.concatenate(arrays)
    padded = [
        np.pad(np.asarray(x, float), [(0, 0), *((0, n) for n in widths)], constant_values=np.nan)
        for x, widths in zip(arrays, shapes.max(0) - shapes, strict=True)
    ]
    return np.concatenate(padded)


def merge_points(parts: Iterable[tuple[Int[np.ndarray, "..."], Arrays]]) -> Arrays:
    """Join (point indices, their arrays) pairs in the points' order, with NaN for missing names."""
    indices, batches = zip(*parts, strict=True)
    points = np.concatenate(indices)
    order = slice(None) if (np.diff(points) > 0).all() else points.argsort()

    def merge_variable(name: str, rank: int) -> np.ndarray:
        arrays = [
            batch[name] if name in batch else np.full((len(index), *[0] * (rank - 1)), np.nan)
            for index, batch in zip(indices, batches, strict=True)
        ]
        return concatenate_padded(arrays)[order]

    return {name: merge_variable(name, rank) for name, rank in get_ranks(batches).items()}


def drop_complete_run_counts(arrays: Arrays, runs: int) -> Arrays:
    """`runs_held` stays only if some point has fewer than `runs`."""
    is_complete = (arrays["runs_held"] == runs).all()
    return {name: x for name, x in arrays.items() if name != "runs_held" or not is_complete}


def label_variables(arrays: Arrays, descriptions: Descriptions, grid: Mapping[str, Any]) -> dict:
    """xarray variables, with each array's first axis reshaped to the dimensions of `grid`."""
    shape, variables = tuple(map(len, grid.values())), {}
    for name, (axes, text) in descriptions.items():
        if name in arrays:
            values = arrays[name].reshape(shape + arrays[name].shape[1:])
            variables[name] = [*grid, *axes], values, {"description": text} if text else {}
    return variables


def build_dataset(
    variables: Mapping[str, Any], coords: Mapping[str, Any], results: Results, **attrs: Any
) -> xr.Dataset:
    """The attributes record the device and versions, for reproducibility."""
    attrs |= {"format_version": FORMAT_VERSION, "device": results.device}
    attrs |= {f"{name}_version": number for name, number in get_versions().items()}
    dataset = xr.Dataset(variables, coords, attrs | {"nljax_version": results.nljax_version})
    labels = {"level": list(QUANTILE_LEVELS), "kept": np.arange(dataset.sizes.get("kept", 0))}
    return dataset.assign_coords({name: x for name, x in labels.items() if name in dataset.dims})
