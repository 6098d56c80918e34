"""Jaxpr analysis: a digest of a program's operations and constants, its cost, and its hazards.

Checkpoints store digests, so the text that is hashed for arrays and lists must not change.
"""

import hashlib
import math
import re
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal

_WHILE_ITERATIONS = 2
"""A guess. The sampler's loops seldom iterate, and a search's are nested, so theirs multiply."""

_CALLBACKS = frozenset(["debug_callback", "debug_print", "io_callback", "pure_callback"])

_LABEL_PARAMS = frozenset(["name", "in_tree", "out_tree"])
"""Parameters of an equation that change none of its values."""

_ADDRESS, _HIDDEN_VALUES = re.compile(r" at 0x[0-9a-f]+"), re.compile(r"\{ lambda|[aA]rray\(")

_analyses: weakref.WeakKeyDictionary[Jaxpr, "Analysis"] = weakref.WeakKeyDictionary()
"""A jitted function keeps its jaxpr, so a trial's second trace has few new equations."""


class Analysis(NamedTuple):
    digest: str
    max_size: int = 1
    """The entries of the largest array that is computed."""
    work: int = 0
    """About how many entries are computed."""
    is_opaque: bool = False
    """Whether it holds a callback or an object whose values the digest cannot cover."""
    has_loop: bool = False
    is_open_ended: bool = False
    """Whether a `while_loop` outside nljax's batched kernels may make `work` far too low."""
    is_unsafe_to_vmap: bool = False
    """`jax.vmap` runs code that a condition guards, copies a branch's shared operands to every
    lane, and changes the draws of any generator but Threefry."""


def analyze_value(value: Any) -> Analysis:
    """Of a jaxpr, an equation's parameter, or nested lists of arrays."""
    if isinstance(value, Jaxpr):
        if value not in _analyses:
            _analyses[value] = _analyze_jaxpr(value)
        return _analyses[value]
    if isinstance(value, tuple | list):
        return _merge_analyses(map(analyze_value, value))
    if isinstance(value, frozenset):
        return analyze_value(sorted(map(repr, value)))
    if isinstance(value, jax.Ref):
        raise ValueError(
            "Runs are independent, so they cannot share a jax.Ref; create it inside the function, "
            "or pass its value."
        )
    if hasattr(value, "__array__") and not isinstance(value, type):
        is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
        array = np.asarray(jax.random.key_data(value) if is_key else value)
        return Analysis(f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}")
    text = _ADDRESS.sub("", repr(value))
    return Analysis(text, is_opaque=bool(_HIDDEN_VALUES.search(text)))


def _merge_analyses(parts: Iterable[Analysis]) -> Analysis:
    digests, sizes, work, *flags = zip(Analysis(""), *parts, strict=True)
    digest = hashlib.sha256("\n".join(digests).encode()).hexdigest()
    return Analysis(digest, max(sizes), sum(work), *map(any, flags))


def _analyze_jaxpr(jaxpr: Jaxpr) -> Analysis:
    indices: dict[Any, int] = {}

    def describe_variables(variables: Iterable[Any]) -> Analysis:
        """Each variable by the order in which it first appears, and each literal by its value."""
        names = (
            analyze_value([v.val, v.aval]).digest
            if isinstance(v, Literal)
            else indices.setdefault(v, len(indices))
            for v in variables
        )
        return Analysis(str(list(names)))

    inputs = [*jaxpr.constvars, *jaxpr.invars]
    types = Analysis(str([v.aval.str_short() for v in inputs]))
    parts = [analyze_value(jaxpr.consts), describe_variables(inputs), types]
    for eqn in jaxpr.eqns:
        parts += [describe_variables([*eqn.invars, *eqn.outvars]), analyze_equation(eqn)]
    return _merge_analyses([*parts, describe_variables(jaxpr.outvars)])


def analyze_equation(eqn: JaxprEqn) -> Analysis:
    name, params = eqn.primitive.name, eqn.params
    inner = analyze_value([name, *(params[key] for key in sorted(params.keys() - _LABEL_PARAMS))])
    sizes = [math.prod(getattr(variable.aval, "shape", ())) for variable in eqn.outvars]
    iterations = {"scan": params.get("length", 1), "while": _WHILE_ITERATIONS}.get(name, 1)
    has_own_rule = name == "custom_vmap_call"
    is_unsafe = (
        (name == "cond" and not params.get("branches_platforms"))
        or (name == "while" and inner.has_loop)
        or name == "rng_bit_generator"
        or (name.startswith("random_") and any("rbg>" in str(v.aval) for v in eqn.invars))
    )
    return Analysis(
        inner.digest,
        max([inner.max_size, *sizes]),
        iterations * inner.work + sum(sizes),
        inner.is_opaque or name in _CALLBACKS,
        inner.has_loop or name == "while",
        name == "while" or (inner.is_open_ended and not has_own_rule),
        is_unsafe or (inner.is_unsafe_to_vmap and not has_own_rule),
    )
