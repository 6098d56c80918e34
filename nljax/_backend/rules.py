"""Batching rules that keep the batch axis last.

A rule takes an equation and its operands, of which at least one is batched. It applies only to the
dtypes and parameters that `RULES` lists for it, and may still decline by returning None.
"""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jaxtyping import Array, Shaped

from nljax._backend.device import is_cpu, materialize_on_cpu
from nljax._backend.special import erf_inv

_MAX_PRODUCT_SIZE = 256
"""A matrix product with a larger result or shared operand is quicker as a library call."""

_MAX_UNROLLED_TERMS = 8
"""Longer reductions were no quicker unrolled than as a scatter, and compile more slowly."""

DTYPES = {np.dtype(code) for code in ("?", "i4", "i8", "u4", "u8", "f4", "f8")}
_BOOL, _FLOAT64 = {np.dtype(bool)}, {np.dtype(float)}
_REDUCED_DTYPES = DTYPES - _BOOL - {np.dtype("float32")}  # A long float32 sum needs XLA's tree.


class Rule(NamedTuple):
    apply: Callable[[JaxprEqn, Sequence[Any]], Any]
    params: str = ""
    """The names of those that it handles. Any other must be None."""
    dtypes: Collection[np.dtype] = DTYPES


def apply_rule(eqn: JaxprEqn, operands: Sequence[Any]) -> Any:
    """None if no rule covers the equation."""
    if (rule := RULES.get(eqn.primitive.name)) is None:
        return None
    variables = [*eqn.invars, *eqn.outvars]
    has_dtypes = all(getattr(v.aval, "dtype", None) in rule.dtypes for v in variables)
    has_params = all(x is None or name in rule.params.split() for name, x in eqn.params.items())
    return rule.apply(eqn, operands) if has_dtypes and has_params else None


def is_batched(variable: Any, value: Any) -> bool:
    """Whether `value` has one more axis than the unbatched `variable` that it stands for."""
    return jnp.ndim(value) > variable.aval.ndim


def ensure_batched(variable: Any, value: Any, axis_size: int) -> Any:
    if is_batched(variable, value):
        return value
    return lax.broadcast_in_dim(value, (*jnp.shape(value), axis_size), range(jnp.ndim(value)))


def bind_equation(eqn: JaxprEqn, *operands: Any, **new_params: Any) -> Any:
    return eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | new_params))


def get_axis_size(eqn: JaxprEqn, operands: Sequence[Any]) -> int:
    return next(x.shape[-1] for v, x in zip(eqn.invars, operands, strict=True) if is_batched(v, x))


def _batch_operands(eqn: JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    axis_size = get_axis_size(eqn, operands)
    return [ensure_batched(v, x, axis_size) for v, x in zip(eqn.invars, operands, strict=True)]


def _get_result_shape(eqn: JaxprEqn, operands: Sequence[Any]) -> tuple[int, ...]:
    result: Any = eqn.outvars[0].aval
    return (*result.shape, get_axis_size(eqn, operands))


def _broadcast_operand(variable: Any, value: Any, shape: tuple[int, ...], axes: Any) -> Array:
    """A batched value is stored before it is repeated, so that it is computed once."""
    if not is_batched(variable, value):
        return lax.broadcast_in_dim(value, shape, axes)
    stored = materialize_on_cpu(value) if value.size < math.prod(shape) else value
    return lax.broadcast_in_dim(stored, shape, (*axes, len(shape) - 1))


def _batch_elementwise(eqn: JaxprEqn, operands: Sequence[Any]) -> Any:
    shape = _get_result_shape(eqn, operands)
    takes_scalars = len(operands) == 2 and eqn.primitive.name != "add_any"

    def broadcast_to_result(variable: Any, value: Any) -> Any:
        if jnp.shape(value) == shape or (jnp.ndim(value) == 0 and takes_scalars):
            return value
        return _broadcast_operand(variable, value, shape, range(variable.aval.ndim))

    return bind_equation(eqn, *map(broadcast_to_result, eqn.invars, operands))


def _batch_broadcast(eqn: JaxprEqn, operands: Sequence[Any]) -> Any:
    shape, axes = _get_result_shape(eqn, operands), eqn.params["broadcast_dimensions"]
    return _broadcast_operand(eqn.invars[0], operands[0], shape, axes)


def _batch_reshape(eqn: JaxprEqn, operands: Sequence[Any]) -> Any:
    return lax.reshape(operands[0], _get_result_shape(eqn, operands))


def _batch_transpose(eqn: JaxprEqn, operands: Sequence[Any]) -> Any:
    order = eqn.params["permutation"]
    return lax.transpose(operands[0], (*order, len(order)))


def _batch_leading_axes(eqn: JaxprEqn, operands: Sequence[Any]) -> Any:
    """For primitives that count their axes from the front, and leave the others alone."""
    return bind_equation(eqn, *_batch_operands(eqn, operands))


def _batch_slice(eqn: JaxprEqn, operands: Sequence[Any]) -> Any:
    (values,), params = operands, eqn.params
    starts, limits = (*params["start_indices"], 0), (*params["limit_indices"], values.shape[-1])
    return lax.slice(values, starts, limits, (*params["strides"], 1) if params["strides"] else None)


def _batch_dynamic_slice(eqn: JaxprEqn, operands: Sequence[Any]) -> Any:
    values, *starts = operands
    if not starts or any(map(jnp.ndim, starts)):
        return None
    sizes = _get_result_shape(eqn, operands)
    return bind_equation(eqn, values, *starts, jnp.zeros_like(starts[0]), slice_sizes=sizes)


def _batch_dynamic_update(eqn: JaxprEqn, operands: Sequence[Any]) -> Any:
    if not (starts := operands[2:]) or any(map(jnp.ndim, starts)):
        return None
    values, update = _batch_operands(eqn, operands)[:2]
    return bind_equation(eqn, values, update, *starts, jnp.zeros_like(starts[0]))


def _batch_gather(eqn: JaxprEqn, operands: Sequence[Any]) -> Any:
    values, indices = operands
    if is_batched(eqn.invars[1], indices):
        return None
    numbers, last = eqn.params["dimension_numbers"], len(_get_result_shape(eqn, operands)) - 1
    numbers = numbers._replace(offset_dims=(*numbers.offset_dims, last))
    sizes, values = (*eqn.params["slice_sizes"], values.shape[-1]), materialize_on_cpu(values)
    return bind_equation(eqn, values, indices, dimension_numbers=numbers, slice_sizes=sizes)


def _batch_scatter(eqn: JaxprEqn, operands: Sequence[Any]) -> Any:
    if is_batched(eqn.invars[1], indices := operands[1]):
        return None
    (values, _, updates), numbers = _batch_operands(eqn, operands), eqn.params["dimension_numbers"]
    numbers = numbers._replace(update_window_dims=(*numbers.update_window_dims, updates.ndim - 1))
    return bind_equation(eqn, values, indices, updates, dimension_numbers=numbers)


def _reduce_rows(operation: str, terms: Shaped[Array, "k *rest"]) -> Shaped[Array, "*rest"]:
    """The "sum", "max" or "min" over the first axis, taken a whole row at a time.

    On a CPU, XLA's own reduction finishes one output before it starts the next. With the batch axis
    last it therefore strides through memory, one entry at a time.
    """
    if not is_cpu() or not terms.size:
        return getattr(jnp, operation)(terms, 0).astype(terms.dtype)
    if len(terms) > _MAX_UNROLLED_TERMS:
        return _scatter_rows(operation, terms)
    combine = {"sum": lax.add, "max": lax.max, "min": lax.min}[operation]
    rows = (lax.index_in_dim(terms, index, keepdims=False) for index in range(len(terms)))
    return materialize_on_cpu(functools.reduce(combine, rows))


def _scatter_rows(operation: str, terms: Shaped[Array, "k *rest"]) -> Shaped[Array, "*rest"]:
    scatter = getattr(jax.ops, f"segment_{operation}")
    return scatter(terms, np.zeros(len(terms), np.int32), 1, mode="promise_in_bounds")[0]


def _batch_reduction(operation: str, eqn: JaxprEqn, operands: Sequence[Any]) -> Any:
    (terms,), axes = operands, eqn.params["axes"]
    if not is_cpu() or not axes or not terms.size:
        return bind_equation(eqn, terms)
    rows = lax.collapse(jnp.moveaxis(terms, axes, range(len(axes))), 0, len(axes))
    if terms.dtype == bool:  # XLA vectorizes floats better.
        return _reduce_rows(operation, rows.astype(float)) > 0
    return _reduce_rows(operation, rows)


def _batch_small_product(eqn: JaxprEqn, operands: Sequence[Any]) -> Any:
    """A matrix product as a sum of elementwise ones: a library call per run costs far more."""
    contracted, paired = eqn.params["dimension_numbers"]
    pairs, sides = list(zip(eqn.invars, operands, strict=True)), []
    result_size = math.prod(_get_result_shape(eqn, operands)[len(paired[0]) : -1])
    if max(result_size, *(0 if is_batched(v, x) else x.size for v, x in pairs)) > _MAX_PRODUCT_SIZE:
        return None
    stored = [materialize_on_cpu(x) if is_batched(v, x) else x for v, x in pairs]
    for side, values in enumerate(_batch_operands(eqn, stored)):
        leading = *contracted[side], *paired[side]
        values = jnp.moveaxis(values, leading, range(len(leading)))
        sides.append(lax.collapse(values, 0, len(contracted[side])))
    (left, right), common = sides, 1 + len(paired[0])
    left, right = (
        jnp.expand_dims(left, range(left.ndim - 1, left.ndim + right.ndim - common - 2)),
        jnp.expand_dims(right, range(common, left.ndim - 1)),
    )
    return _reduce_rows("sum", left * right)


_ELEMENTWISE = """abs add add_any and clamp div eq exp expm1 floor ge gt is_finite le log log1p lt
max min mul ne neg not or polynomial pow rem select_n shift_left shift_right_arithmetic
shift_right_logical sign sqrt square stop_gradient sub xor"""
_INDEXING_PARAMS = "dimension_numbers indices_are_sorted unique_indices mode"

RULES: dict[str, Rule] = {
    **dict.fromkeys(_ELEMENTWISE.split(), Rule(_batch_elementwise)),
    **dict.fromkeys(
        ["concatenate", "split", "squeeze", "stack", "unstack"],
        Rule(_batch_leading_axes, "axis dimension dimensions sizes"),
    ),
    **dict.fromkeys(
        ["scatter", "scatter-add", "scatter-max", "scatter-min"],
        Rule(_batch_scatter, f"{_INDEXING_PARAMS} update_jaxpr update_consts"),
    ),
    "broadcast_in_dim": Rule(_batch_broadcast, "shape broadcast_dimensions"),
    "convert_element_type": Rule(_batch_elementwise, "new_dtype weak_type"),
    "dot_general": Rule(_batch_small_product, "dimension_numbers preferred_element_type", _FLOAT64),
    "dynamic_slice": Rule(_batch_dynamic_slice, "slice_sizes"),
    "dynamic_update_slice": Rule(_batch_dynamic_update),
    "erf_inv": Rule(lambda _, operands: erf_inv(*operands), dtypes=_FLOAT64),
    "gather": Rule(_batch_gather, f"{_INDEXING_PARAMS} slice_sizes fill_value"),
    "integer_pow": Rule(_batch_elementwise, "y"),
    "reduce_and": Rule(functools.partial(_batch_reduction, "min"), "axes", _BOOL),
    "reduce_max": Rule(functools.partial(_batch_reduction, "max"), "axes", _REDUCED_DTYPES),
    "reduce_min": Rule(functools.partial(_batch_reduction, "min"), "axes", _REDUCED_DTYPES),
    "reduce_or": Rule(functools.partial(_batch_reduction, "max"), "axes", _BOOL),
    "reduce_sum": Rule(functools.partial(_batch_reduction, "sum"), "axes", _REDUCED_DTYPES),
    "reshape": Rule(_batch_reshape, "new_sizes"),
    "slice": Rule(_batch_slice, "start_indices limit_indices strides"),
    "transpose": Rule(_batch_transpose, "permutation"),
}
"""By the primitive's name. One that is missing, as after JAX renames it, is slower but right."""
