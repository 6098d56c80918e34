"""Validate a grid of factors, and convert their levels to the trial's arguments."""

import enum
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from nljax._backend.analysis import analyze_value
from nljax.montecarlo.job import MAX_POINTS
from nljax.montecarlo.levels import Index, Levels
from nljax.montecarlo.trial import get_data, is_data

RESERVED_NAMES = ("key", "run", "kept", "level", "runs_held")


class Fixed:
    """A static level: an opaque leaf that reaches the trial unchanged, with a trace of its own."""

    def __init__(self, value: Any) -> None:
        self.value = value


class Number(NamedTuple):
    """A Python number in a factor's level, stored as a data leaf so that it is traced."""

    value: Any


def unwrap_level(level: Any) -> Any:
    """A `Number` becomes a weakly typed tracer, which promotes as the Python number would."""

    def unwrap_leaf(leaf: Any) -> Any:
        if not isinstance(leaf, Number):
            return leaf
        return lax.full_like(0.0 if leaf.value.dtype == float else 0, leaf.value)

    if isinstance(level, Fixed):
        return level.value
    return jax.tree.map(unwrap_leaf, level, is_leaf=lambda x: isinstance(x, Number))


class Factor(NamedTuple):
    labels: np.ndarray
    levels: list[Any]
    """The user's levels, with NumPy scalars converted to Python numbers."""
    is_mapping: bool

    @classmethod
    def from_arguments(cls, name: Any, argument: Any) -> "Factor":
        if not isinstance(name, str) or not name.isidentifier() or name in RESERVED_NAMES:
            raise ValueError(
                f"A factor cannot be called {name!r}; name it like an argument of the trial, and "
                f"not {', '.join(RESERVED_NAMES)}."
            )
        is_sequence = np.iterable(argument) and not isinstance(argument, str | enum.Enum)
        if isinstance(argument, np.ndarray) and argument.ndim == 1:
            items = argument.tolist()
        else:
            items = [_convert_scalar(x) for x in (argument if is_sequence else [argument])]
        labels = list(map(get_label, items))
        is_numeric = all(isinstance(x, int | float) and not math.isnan(x) for x in labels)
        if not labels or not (is_numeric or all(isinstance(x, str) for x in labels)):
            raise ValueError(
                f"The factor {name!r} must list numbers or names, or map names to values, like "
                f"{{'small': ..., 'large': ...}}; it is {argument!r:.60}."
            )
        if len(np.unique(labels)) < len(labels):
            raise ValueError(f"The factor {name!r} repeats a level; list each once.")
        is_mapping = isinstance(argument, Mapping)
        return cls(np.array(labels), list(argument.values()) if is_mapping else items, is_mapping)

    @property
    def is_numeric(self) -> bool:
        return set(map(type, self.levels)) <= {int, float}

    @property
    def has_arrays(self) -> bool:
        return not self.is_numeric and bool(get_data(self.levels))

    def stack_levels(self, is_static: bool) -> Levels:
        """The levels as the trial's arguments, before `unwrap_level`."""
        if is_static:
            return Levels.from_trees(list(map(Fixed, self.levels)))
        # Integers among floats share their program if `specialization` finds no difference.
        numbers = np.array(self.levels if self.is_numeric else [])
        if numbers.dtype.kind in "if" and numbers.tolist() == self.levels:
            return Levels.from_stack(Number(numbers))

        def wrap_leaf(leaf: Any) -> Any:
            is_number = type(leaf) is float or (type(leaf) is int and abs(leaf) < 2**63)
            return Number(np.asarray(leaf)) if is_number else leaf

        return Levels.from_trees([jax.tree.map(wrap_leaf, level) for level in self.levels])

    def find_extremes(self, indices: range | np.ndarray) -> list[int]:
        """The minimum and maximum level and integer level; if not numeric, the first and last."""
        indices = np.asarray(indices).tolist()
        if not self.is_numeric:
            return sorted({indices[0], indices[-1]})
        ordered = sorted(indices, key=self.levels.__getitem__)
        integers = [index for index in ordered if type(self.levels[index]) is int]
        return list(dict.fromkeys([ordered[0], *integers[:1], *integers[-1:], ordered[-1]]))

    def describe_levels(self) -> list[Any]:
        """The checkpoint's setting, with numbers as floats. The program's digest has the rest."""

        def convert_leaf(leaf: Any) -> Any:
            is_number = type(leaf) is float or (type(leaf) is int and float(leaf) == leaf)
            return np.asarray(leaf, float) if is_number else leaf

        levels = self.levels if self.is_mapping else self.labels.tolist()
        data = [get_data(list(map(convert_leaf, jax.tree.leaves(level)))) for level in levels]
        return [self.labels, analyze_value(data).digest]


def _convert_scalar(item: Any) -> Any:
    is_numpy = isinstance(item, np.generic) or (is_data(item) and not item.ndim)
    return item.item() if is_numpy else item


def get_label(item: Any) -> Any:
    """The coordinate label of `item`. NumPy would truncate a string enum member's name."""
    if not isinstance(item, enum.Enum):
        return item
    return item.value if isinstance(item, str | int | float) else item.name


def format_label(key: Any) -> str:
    """The label of a mapping's `key` as text. `str` would prefix an enum member's class."""
    return str(get_label(key))


def upgrade_description(stored: Any, grid: Mapping[str, Factor]) -> Any:
    """Version 0.2 described a static factor without its data, which its program covered."""
    for name in stored.keys() & grid.keys():
        if stored[name][1] == analyze_value([[]] * len(grid[name].levels)).digest:
            stored[name][1] = grid[name].describe_levels()[1]
    return stored


def check_grid(trial: Callable[..., Any], argument: Any) -> dict[str, Factor]:
    argument = {} if argument is None else argument
    if not isinstance(argument, Mapping):
        raise ValueError("grid must map each factor to its levels, like {'samples': [10, 100]}.")
    grid = {name: Factor.from_arguments(name, levels) for name, levels in argument.items()}
    if (size := math.prod(len(factor.levels) for factor in grid.values())) > MAX_POINTS:
        raise ValueError(
            f"The grid has {size:,} points, over the limit of {MAX_POINTS:,}; use a coarser one."
        )
    try:
        inspect.signature(trial).bind("key", **grid, **({"run": 0} if takes_run(trial) else {}))
    except TypeError as error:
        signature = ", ".join(["key", *grid])
        raise ValueError(f"trial must be a function that takes ({signature}): {error}.") from None
    return grid


def takes_run(trial: Callable[..., Any]) -> bool:
    return "run" in inspect.signature(trial).parameters


def select_levels(grid: Mapping[str, Levels], point: Index) -> dict[str, Any]:
    """Each factor's level at a point, or at a vector of them. The last factor varies fastest."""
    selected = {}
    for name, levels in reversed(list(grid.items())):
        point, index = divmod(point, len(levels))
        selected[name] = levels[index]
    return selected
