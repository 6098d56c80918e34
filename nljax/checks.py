"""Input validation. Shapes are always checked, values only where they are concrete."""

import difflib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array, ArrayLike
from numpy.typing import ArrayLike as NumpyLike

from nljax._backend.device import is_cpu, require_float64

Numbers = ArrayLike | NumpyLike | Sequence[Any]
"""An array argument: a number, nested lists, a NumPy or JAX array."""

Checked = np.ndarray | Array
"""A NumPy array if the values are concrete, or else a tracer."""

MAX_SAMPLES = 10**12

MAX_TOTAL = MAX_SAMPLES * 1.001
"""The maximum attack count under one coverage, with a margin for rounding and smoothing."""


def is_concrete(*values: Any) -> bool:
    return not any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(values))


def as_numeric_array(name: str, value: Any) -> Checked:
    """`value` as an array of real numbers, which keeps its dtype."""
    require_float64()
    try:
        array = np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except ValueError:
        raise ValueError(f"{name} has rows of different lengths; make them equal.") from None
    if array.dtype.kind not in "iuf":
        raise ValueError(f"{name} must hold real numbers, but it is {value!r:.60}.")
    return array


def copy_if_numpy(value: Any) -> Any:
    """Copy NumPy leaves, which the caller could mutate later and which JAX may alias."""

    def copy_leaf(leaf: Any) -> Any:
        is_mutable = hasattr(leaf, "__array__") and not isinstance(leaf, jax.Array)
        return np.array(leaf) if is_mutable else leaf

    return value if isinstance(value, jax.Array) else jax.tree.map(copy_leaf, value)


def copy_as_arrays(value: Any) -> Any:
    """Copy a pytree's arrays, and convert each list of numbers to an array."""

    def is_number_list(item: Any) -> bool:
        return isinstance(item, list) and all(map(np.isscalar, jax.tree.leaves(item)))

    return jax.tree.map(lambda x: jnp.asarray(copy_if_numpy(x)), value, is_leaf=is_number_list)


def require_entries(name: str, array: Checked, predicate: Callable[[Any], Any], rule: str) -> None:
    """Reject a concrete array, naming the first entry for which `predicate` is false."""
    if isinstance(array, np.ndarray) and not np.all(is_valid := predicate(array)):
        index = np.unravel_index(np.argmin(is_valid), array.shape)
        entry = f"{name}[{', '.join(map(str, index))}]" if index else "it"
        raise ValueError(f"{name} must be {rule}, but {entry} is {array[index]:.15g}.")


def check_finite(name: str, value: Any) -> Checked:
    array = as_numeric_array(name, value)
    require_entries(name, array, np.isfinite, "finite")
    return array.astype(float)


def check_positive(name: str, value: Any) -> Checked:
    array = check_finite(name, value)
    require_entries(name, array, lambda x: x > 0, "above 0")
    return array


def check_scalar(name: str, value: Any) -> Checked:
    """One number, 0 or more."""
    array = check_finite(name, value)
    if array.ndim:
        raise ValueError(f"{name} must be one number, but its shape is {array.shape}.")
    require_entries(name, array, lambda x: x >= 0, "0 or more")
    return array


def check_probability(name: str, value: Any) -> Checked:
    array = check_scalar(name, value)
    require_entries(name, array, lambda x: (x > 0) & (x < 1), "between 0 and 1")
    return array


def check_integers(name: str, value: Any, minimum: int, maximum: int) -> Checked:
    """Integers in a closed range. A float such as 1e6 is accepted."""
    array = as_numeric_array(name, value)
    rule = f"a whole number from {minimum} to {maximum:,}"
    require_entries(
        name, array, lambda x: (np.floor(x) == x) & (minimum <= x) & (x <= maximum), rule
    )
    return array.astype(int)


def check_count(name: str, value: Any, minimum: int = 1, maximum: int = 10**12) -> int:
    """One static integer, such as a run count."""
    array = check_integers(name, value, minimum, maximum)
    if array.ndim or not is_concrete(array):
        raise ValueError(f"{name} must be one static number, but it is {value!r:.60}.")
    return int(array)


def check_seed(name: str, value: Any) -> int:
    return check_count(name, value, minimum=0, maximum=2**63 - 1)


def check_key(value: Any) -> None:
    is_typed_key = jnp.issubdtype(getattr(value, "dtype", int), jax.dtypes.prng_key)
    if getattr(value, "shape", None) != (() if is_typed_key else (2,)):
        raise ValueError(f"key must be one JAX key, such as jax.random.key(0), not {value!r:.60}.")


def check_last_axis(name: str, array: Checked, size: int, entity: str) -> None:
    if array.shape[-1:] != (size,):
        raise ValueError(
            f"{name} needs one entry per {entity} ({size}) on its last axis, "
            f"but its shape is {array.shape}."
        )


def check_batch_index(index: Any, batch: tuple[int, ...]) -> tuple[Any, ...]:
    """Validate `index` with NumPy, since JAX would clamp an index that is out of range."""
    if not batch:
        raise IndexError("This is not a batch, so it cannot be indexed.")
    parts = index if isinstance(index, tuple) else (index,)
    parts = tuple(np.asarray(item) if isinstance(item, list) else item for item in parts)
    if any(item is Ellipsis for item in parts):
        raise IndexError("Index a batch by its leading axes, without '...'.")
    if is_concrete(parts):
        np.broadcast_to(0, batch)[parts]
    return parts


def broadcast_vector(name: str, array: Checked, size: int, entity: str) -> Checked:
    if array.shape not in ((), (1,), (size,)):
        raise ValueError(
            f"{name} must be one number, or one per {entity} ({size}), "
            f"but its shape is {array.shape}."
        )
    return array * np.ones(size)


def check_coverage(value: Any, target_count: int) -> Checked:
    array = check_finite("coverage", value)
    check_last_axis("coverage", array, target_count, "target")
    if not array.size:
        raise ValueError(f"coverage is empty, with shape {array.shape}; give at least one.")
    require_entries("coverage", array, lambda x: (x >= 0) & (x <= 1), "between 0 and 1")
    return array


def check_coverage_table(value: Any, target_count: int) -> Checked:
    array = check_coverage(value, target_count)
    if array.ndim != 2:
        raise ValueError(
            f"coverage must be a table with one row per coverage, shape (K, {target_count}), "
            f"but its shape is {array.shape}."
        )
    return array


def check_counts(value: Any, shape: tuple[int, ...]) -> Checked:
    """Counts that the caller cannot mutate: a JAX array on its device, or else a NumPy copy."""
    # Not an empty slice of `value`, which XLA takes half a minute to compile for a large batch.
    host_value = np.zeros(0, value.dtype) if _is_on_accelerator(value) else value
    array = as_numeric_array("counts", host_value)
    array = value if isinstance(value, jax.Array) else array.copy()
    if array.shape[-len(shape) :] != shape:
        raise ValueError(
            f"counts must end in the coverage's shape {shape}, a row per coverage "
            f"and a column per target, but its shape is {array.shape}."
        )
    if not array.size:
        raise ValueError(f"counts holds no runs; its shape is {array.shape}.")
    if is_concrete(array):
        values = array if _is_on_accelerator(array) else np.asarray(array)
        # `sum` is slower than `min` and `max`, so it runs only if it could exceed the limit.
        is_small = (values.min() >= 0) & (values.max() <= MAX_SAMPLES // shape[-1])
        if is_concrete(is_small) and not is_small:
            _require_counts(np.asarray(array))
    return array


def _is_on_accelerator(value: Any) -> bool:
    return isinstance(value, jax.Array) and not is_cpu()


def _require_counts(counts: np.ndarray) -> None:
    require_entries("counts", counts, lambda n: (n >= 0) & (n < np.inf), "finite and 0 or more")
    with np.errstate(over="ignore"):
        total = counts.sum(-1, dtype=float).max()
    if total > MAX_TOTAL:
        raise ValueError(
            f"counts has {total:.3g} attacks under one coverage, and the limit is 10¹²; "
            "check its units, or scale it down."
        )


def has_invalid_counts(counts: Array) -> Array:
    """`_require_counts` for counts that were traced during input validation."""
    return ~((counts.min() >= 0) & (counts.sum(1).max() <= MAX_TOTAL))


def make_unknown_name_error(kind: str, name: Any, choices: Collection[Any]) -> ValueError:
    """The message suggests the closest of `choices`, or else lists them."""
    matches = difflib.get_close_matches(str(name).lower(), [str(k) for k in choices], n=1)
    hint = f"there are {', '.join(map(repr, choices))}."
    if matches and matches[0] != name:
        hint = f"did you mean {matches[0]!r}?"
    return ValueError(f"There is no {kind} {name!r}; {hint}")


def check_choice(kind: str, name: Any, choices: Collection[Any]) -> None:
    if name not in choices:
        raise make_unknown_name_error(kind, name, choices)


def broadcast_batch_shapes(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{name} has {shape}" for name, shape in shapes.items())
        raise ValueError(f"The batch axes must broadcast together, but {listed}.") from None


def check_shares(value: Any, row_count: int) -> np.ndarray:
    """Each coverage's share of the attacks; equal if `value` is None."""
    if value is None:
        return np.full(row_count, 1 / row_count)
    array = np.asarray(check_positive("share", value))
    if array.shape != (row_count,) or abs(array.sum() - 1) > 0.01:
        raise ValueError(f"share must be {row_count} numbers, one per coverage, that sum to 1.")
    return array / array.sum()
