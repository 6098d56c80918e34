"""Find arithmetic on integer levels that Python computes exactly, but a tracer's int64 may not."""

import math
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, Literal, jaxprs_in_params

_INT64_LIMIT = 2**63


def may_overflow(jaxpr: Jaxpr, max_magnitude: int) -> bool:
    """Whether an int64 that is computed from weakly typed integers alone can leave its range.

    Those are Python's integers in the trial, and none exceeds `max_magnitude`. A power with a
    traced exponent always can, which covers the negative exponents that int64 gets wrong too.
    """
    bounds: dict[Any, int] = {v: max_magnitude for v in jaxpr.invars if _is_python_integer(v)}

    def get_bound(variable: Any) -> int | None:
        if isinstance(variable, Literal):
            magnitude = abs(int(variable.val)) if _is_int64(variable) else 1
            return magnitude if magnitude < _INT64_LIMIT - 1 else 1  # JAX clips to those limits.
        return 1 if getattr(variable.aval, "dtype", None) == np.bool else bounds.get(variable)

    for eqn in jaxpr.eqns:
        name, operands = eqn.primitive.name, list(map(get_bound, eqn.invars))
        known_bounds = [bound for bound in operands if bound is not None]
        largest = max(known_bounds, default=max_magnitude)
        uses_level = any(v in bounds for v in eqn.invars if not isinstance(v, Literal))
        if uses_level and any(may_overflow(x, largest) for x in jaxprs_in_params(eqn.params)):
            return True
        if None not in operands:
            bound = _propagate_bound(name, eqn.params, known_bounds, largest)
            bounds |= dict.fromkeys(filter(_is_int64, eqn.outvars), bound)
            if bound >= _INT64_LIMIT and any(map(_is_int64, eqn.outvars)):
                return True
        elif name == "convert_element_type":  # As `unwrap_level` makes a level weakly typed.
            bounds |= dict.fromkeys(filter(_is_python_integer, eqn.outvars), max_magnitude)
    return False


def _propagate_bound(name: str, params: dict[str, Any], operands: list[int], largest: int) -> int:
    if name == "integer_pow":
        return largest ** abs(params["y"])
    if name in ("pow", "shift_left"):
        return _INT64_LIMIT
    bounds = {"add": sum(operands), "sub": sum(operands), "mul": math.prod(operands)}
    return bounds.get(name, largest)


def _is_int64(variable: Any) -> bool:
    return getattr(variable.aval, "dtype", None) == np.int64 and not variable.aval.shape


def _is_python_integer(variable: Any) -> bool:
    return _is_int64(variable) and variable.aval.weak_type
