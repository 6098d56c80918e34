"""JAX's random numbers, to the last bit, in a form that vectorizes over runs.

On a CPU, JAX computes Threefry in a loop that copies its whole state in every iteration. That costs
several times the arithmetic, and most trials draw from it.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn
from jax.extend.random import threefry_prng_impl as threefry
from jax.random import key_data
from jaxtyping import Array, UInt32

# Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw, 2011).
_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY, _KEY_INJECTIONS = np.uint32(0x1BD11BDA), 5

Words = UInt32[Array, "..."]


def _hash_words(key0: Words, key1: Words, x0: Words, x1: Words) -> list[Words]:
    keys = key0, key1, key0 ^ key1 ^ _PARITY
    x0, x1 = x0 + key0, x1 + key1
    for injection in range(1, _KEY_INJECTIONS + 1):
        for bits in _ROTATIONS[(injection - 1) % 2]:
            x0 += x1
            x1 = x0 ^ (x1 << bits | x1 >> 32 - bits)
        x0, x1 = x0 + keys[injection % 3], x1 + keys[(injection + 1) % 3] + injection
    return [x0, x1]


_ONE_STREAM = "num_streams", 1
_wrap_key = functools.partial(jax.random.wrap_key_data, impl="threefry2x32")
_EXPANSIONS: dict[str, Callable[..., Any]] = {
    "threefry2x32": lambda _, *words: _hash_words(*words),
    "random_bits": lambda p, key: threefry.random_bits(key_data(key), p["bit_width"], p["shape"]),
    "random_split": lambda p, key: _wrap_key(threefry.split(key_data(key), p["shape"])),
    "random_fold_in": lambda _, key, data: _wrap_key(threefry.fold_in(key_data(key), data)),
}


def expand_equation(eqn: JaxprEqn) -> Jaxpr | None:
    """The same computation in elementwise operations, if the equation draws from one key."""
    name, params, avals = eqn.primitive.name, eqn.params, list[Any](v.aval for v in eqn.invars)
    if name not in _EXPANSIONS or any(
        value is not None and param not in ("bit_width", "shape") and (param, value) != _ONE_STREAM
        for param, value in params.items()
    ):
        return None
    if name != "threefry2x32" and (str(avals[0]) != "key<fry>[]" or avals[-1].shape):
        return None
    specs = (jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals)
    return jax.make_jaxpr(functools.partial(_EXPANSIONS[name], params))(*specs)
