"""`jax.vmap` with a trailing batch axis throughout, so that vector lanes run over the batch.

`jax.vmap` moves its axis to the front at almost every step, and XLA then vectorizes over the few
targets of one run. This interpreter applies each equation of a jaxpr by the first way that covers
it: a rule in `rules` or `control_flow`, `jax.vmap` where that is safe, or one lane at a time.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, jaxpr_as_fun
from jax.ref import AbstractRef
from jaxtyping import Array

from nljax._backend import control_flow, threefry
from nljax._backend.analysis import analyze_equation
from nljax._backend.control_flow import Active
from nljax._backend.device import is_cpu, materialize_on_cpu
from nljax._backend.rules import apply_rule, bind_equation, ensure_batched, is_batched

_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "custom_jvp_call": "call_jaxpr"}
"""Inlined. Derivative rules do not matter, as `map_runs` differentiates the function of one run."""

_elementwise_functions: dict[str, Callable[..., Array]] = {}


def vmap_trailing(
    function: Callable[..., Any], arguments: Sequence[Any], flags: Sequence[bool], axis_size: int
) -> Any:
    """Map over the last axis of the `arguments` whose flag is true. Results get that axis too."""
    pairs = list(zip(arguments, flags, strict=True))
    if axis_size == 1:
        results = function(*(x[..., 0] if flag else x for x, flag in pairs))
        return jax.tree.map(lambda x: jnp.expand_dims(x, -1), results)
    specs = [jax.ShapeDtypeStruct(x.shape[: x.ndim - flag], x.dtype) for x, flag in pairs]
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*specs)
    results = zip(jaxpr.outvars, _evaluate_jaxpr(jaxpr, arguments, None), strict=True)
    return jax.tree.structure(shapes).unflatten(ensure_batched(*r, axis_size) for r in results)


def vmap_leading(function: Callable[[Any], Array], batch: Any) -> Array:
    """`jax.vmap(function)(batch)`, for a function with no custom derivative that matters."""
    leaves, structure = jax.tree.flatten(jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), batch))
    flags, size = [True] * len(leaves), leaves[0].shape[-1]
    result = vmap_trailing(lambda *xs: function(structure.unflatten(xs)), leaves, flags, size)
    return jnp.moveaxis(result, -1, 0)


def hoist_invariants(jaxpr: Jaxpr, data: Sequence[Any]) -> Callable[[Array], list[Array]]:
    """Turn a jaxpr of `(*data, run)` into a function of a vector of runs. `data` may be batched.

    What does not depend on the run is computed now, and so only once if the result is in a loop.
    """
    *data_variables, run = jaxpr.invars
    invariants = dict(zip([*jaxpr.constvars, *data_variables], [*jaxpr.consts, *data], strict=True))
    remaining, has_refs = [], _creates_refs(jaxpr)
    for eqn in jaxpr.eqns:
        is_invariant = all(isinstance(v, Literal) or v in invariants for v in eqn.invars)
        if is_invariant and not eqn.effects and not has_refs:
            _evaluate_equations([eqn], invariants, None)
        else:
            remaining.append(eqn)

    def compute_runs(runs: Array) -> list[Array]:
        values = invariants | {run: runs if len(runs) > 1 else runs[0]}
        if has_refs:
            results = _evaluate_jaxpr(jaxpr, [*data, values[run]], None)
        else:
            _evaluate_equations(remaining, values, None)
            results = [_read_variable(variable, values) for variable in jaxpr.outvars]
        return [
            ensure_batched(*pair, len(runs)) for pair in zip(jaxpr.outvars, results, strict=True)
        ]

    return compute_runs


def mark_elementwise(function: Callable[..., Array]) -> Callable[..., Array]:
    """Mark a function as elementwise, so that it is called with all lanes at once."""

    def call_marked(*operands: Array) -> Array:
        return function(*operands)

    # The interpreter looks it up by this name, which no user or JAX function may share.
    call_marked.__name__ = f"nljax_elementwise_{function.__name__}"
    _elementwise_functions[call_marked.__name__] = function
    return jax.jit(call_marked)


def uneven_while_loop(cond: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
    """`lax.while_loop`, for costly steps of which some runs need many more than others."""

    @jax.jit
    def nljax_uneven_loop(state: Any) -> Any:
        return lax.while_loop(cond, body, state)

    return nljax_uneven_loop(state)


def _creates_refs(jaxpr: Jaxpr) -> bool:
    return any(isinstance(v.aval, AbstractRef) for e in jaxpr.eqns for v in e.outvars)


def _evaluate_jaxpr(
    jaxpr: Jaxpr, arguments: Sequence[Any], active: Active, is_uneven: bool = False
) -> list[Any]:
    if _creates_refs(jaxpr):  # A write changes which variables are batched, which no rule tracks.
        flags, function = list(map(is_batched, jaxpr.invars, arguments)), jaxpr_as_fun(jaxpr)
        return (
            _map_lanes(function, arguments, flags, active) if any(flags) else function(*arguments)
        )
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*jaxpr.consts, *arguments], strict=True))
    _evaluate_equations(jaxpr.eqns, values, active, is_uneven)
    return [_read_variable(variable, values) for variable in jaxpr.outvars]


def _evaluate_equations(
    eqns: Sequence[JaxprEqn], values: dict[Any, Any], active: Active, is_uneven: bool = False
) -> None:
    for eqn in eqns:
        operands = [_read_variable(variable, values) for variable in eqn.invars]
        flags = list(map(is_batched, eqn.invars, operands))
        if not any(flags):
            results = bind_equation(eqn, *operands)
        elif (results := _batch_equation(eqn, operands, flags, active, is_uneven)) is None:
            results = _fall_back(eqn, operands, flags, active)
        results = results if eqn.primitive.multiple_results else [results]
        values.update(zip(eqn.outvars, results, strict=True))


def _read_variable(variable: Any, values: dict[Any, Any]) -> Any:
    return variable.val if isinstance(variable, Literal) else values[variable]


def _batch_equation(
    eqn: JaxprEqn, operands: list[Any], flags: list[bool], active: Active, is_uneven: bool
) -> Any:
    """None if no rule covers it."""
    name, label = eqn.primitive.name, eqn.params.get("name")
    if name == "jit" and label in _elementwise_functions:
        expanded = (x if flag else x[..., None] for x, flag in zip(operands, flags, strict=True))
        return [_elementwise_functions[label](*expanded)]
    if name in _CALLS:
        is_uneven = label == "nljax_uneven_loop"
        return _evaluate_jaxpr(eqn.params[_CALLS[name]], operands, active, is_uneven)
    if name == "cond":
        return control_flow.batch_cond(_evaluate_jaxpr, eqn, operands, active)
    if name == "scan":
        return control_flow.batch_scan(_evaluate_jaxpr, eqn, operands, active)
    if name == "while":
        return control_flow.batch_while(_evaluate_jaxpr, eqn, operands, active, is_uneven)
    if is_cpu() and (expansion := threefry.expand_equation(eqn)):
        results = _evaluate_jaxpr(expansion, operands, active)
        results = materialize_on_cpu(results) if name == "random_bits" else results
        return results if eqn.primitive.multiple_results else results[0]
    return apply_rule(eqn, operands)


def _fall_back(eqn: JaxprEqn, operands: list[Any], flags: list[bool], active: Active) -> Any:
    function, analysis = functools.partial(bind_equation, eqn), analyze_equation(eqn)
    if analysis.is_unsafe_to_vmap:
        return _map_lanes(function, operands, flags, active)
    if analysis.has_loop and active is not None:
        operands = _take_lanes(operands, flags, _replace_inactive(active))
    return jax.vmap(function, tuple(-1 if flag else None for flag in flags), -1)(*operands)


def _map_lanes(function: Any, operands: Sequence[Any], flags: list[bool], active: Active) -> Any:
    axis_size = operands[flags.index(True)].shape[-1]
    lanes = jnp.arange(axis_size) if active is None else _replace_inactive(active)
    results = lax.map(lambda lane: function(*_take_lanes(operands, flags, lane)), lanes)
    return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), results)


def _take_lanes(operands: Sequence[Any], flags: list[bool], lanes: Array) -> list[Any]:
    return [x[..., lanes] if flag else x for x, flag in zip(operands, flags, strict=True)]


def _replace_inactive(active: Array) -> Array:
    """Lane indices in which an active lane stands in for each one whose loop might not end."""
    return jnp.where(active, jnp.arange(len(active)), active.argmax())
