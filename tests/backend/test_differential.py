"""Random programs give the same results batched as run by run.

Values are small integers in every dtype, so that no rounding difference can flip a comparison.
`NLJAX_TEST_PROGRAMS=2000 pytest -n 2 tests/backend/test_differential.py` is the long version.
"""

import contextlib
import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from nljax._backend import rules
from nljax._backend.interpreter import uneven_while_loop, vmap_trailing

PROGRAM_COUNT = int(os.environ.get("NLJAX_TEST_PROGRAMS", 6))
DTYPES = [*sorted(map(str, rules.DTYPES)), "int8", "bfloat16", "float16", "complex128"]
RUN_COUNT = 20
SCALAR_COTANGENT_SEED = 108
"""Its `add_any` has a shared scalar operand, which that primitive does not broadcast."""


def choose_axis(rng, x):
    return int(rng.integers(-x.ndim, x.ndim))


def choose_index(rng, x):
    """One that all runs share, or one for each run. It may be out of bounds."""
    return rng.integers(0, 4) if rng.random() < 0.6 else abs(x.ravel()[0].real).astype(int)


def multiply_matrices(rng, x, y):
    contracted, paired = np.split(rng.permutation(x.ndim)[: rng.integers(3)], [1])
    numbers = (contracted.tolist(),) * 2, (paired.tolist(),) * 2
    return lax.dot_general(x, y, numbers, preferred_element_type=rng.choice([None, x.dtype, float]))


def reduce_with(function):
    return lambda rng, x, _: function(x, tuple(np.flatnonzero(rng.random(x.ndim) < 0.7).tolist()))


def scatter_with(method):
    def scatter_rows(rng, x, y):
        rows = (np.arange(len(x)) + choose_index(rng, y)) * (1 if method == "set" else y.ndim % 2)
        return getattr(x.at[rows], method)(y, mode="drop")

    return scatter_rows


def apply_unary(function):
    return lambda _, x, y: function(x)


def apply_binary(function):
    return lambda _, x, y: function(x, y)


def add_any(x, y):
    is_inexact = jnp.issubdtype(x.dtype, jnp.inexact)
    return jax.vjp(lambda z: (z, z), x)[1]((x, y))[0] if is_inexact else x


EXACT_OPERATIONS = [
    *map(apply_unary, [lax.abs, lax.floor, lax.is_finite, lax.neg, lax.bitwise_not, lax.sign]),
    *map(apply_unary, [lax.square, lax.stop_gradient, jnp.ravel, lambda x: lax.integer_pow(x, 3)]),
    *map(apply_binary, [lax.add, lax.sub, lax.mul, lax.max, lax.min, lax.rem, add_any]),
    *map(apply_binary, [lax.eq, lax.ne, lax.ge, lax.gt, lax.le, lax.lt]),
    *map(apply_binary, [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lax.shift_left]),
    *map(apply_binary, [lax.shift_right_arithmetic, lax.shift_right_logical]),
    *map(reduce_with, [lax.reduce_sum, lax.reduce_max, lax.reduce_min]),
    *map(reduce_with, [lax.reduce_and, lax.reduce_or]),
    *map(scatter_with, ["set", "add", "max", "min"]),
    multiply_matrices,
    lambda _, x, y: lax.clamp(lax.min(x, y), x, y),
    lambda _, x, y: lax.select(x != y, x, jnp.zeros_like(y)),
    lambda _, x, y: jnp.maximum(x[:1], y),
    lambda _, x, y: jnp.polyval(y.ravel()[:3], x),
    lambda rng, x, _: x.astype(rng.choice(["bool", "float32", "float64", "int32"])),
    lambda rng, x, y: jnp.concatenate([x, y], choose_axis(rng, x)),
    lambda rng, x, y: jnp.stack([x, y], choose_axis(rng, x)),
    lambda rng, x, _: jnp.unstack(x, axis=choose_axis(rng, x))[-1],
    lambda rng, x, _: jnp.split(x, [1], choose_axis(rng, x))[0],
    lambda rng, x, _: jnp.transpose(x, rng.permutation(x.ndim)),
    lambda rng, x, _: lax.reshape(x, (x.size,), rng.permutation(x.ndim).tolist()),
    lambda rng, x, _: lax.slice_in_dim(x, 0, None, 2, choose_axis(rng, x)),
    lambda _, x, y: jnp.broadcast_to(x[0], (2, *x.shape)),
    lambda rng, x, y: x.at[np.array([1, 0, 3]) + choose_index(rng, y)].get(
        mode="fill", fill_value=0
    ),
    lambda rng, x, y: lax.dynamic_slice_in_dim(x, choose_index(rng, y), 1, choose_axis(rng, x)),
    lambda rng, x, y: lax.dynamic_update_slice_in_dim(x, y[:1], choose_index(rng, y), 0),
    lambda rng, x, _: jnp.sort(x, choose_axis(rng, x)),
]
ROUNDED_OPERATIONS = [
    *map(apply_unary, [lax.exp, lax.expm1, lax.log, lax.log1p, lax.sqrt]),
    *map(apply_binary, [lax.div, lax.pow]),
    lambda _, x, y: lax.erf_inv(x / 4),
]


def limit_values(x):
    """Back to integers from −3 to 3."""
    small = jnp.nan_to_num(x.real.astype(float)).clip(-3, 3)
    return (abs(small) if x.dtype.kind == "u" else small).astype(x.dtype)


def convert_like(y, x):
    """`y` in the shape and dtype of `x`."""
    return limit_values(
        jnp.resize(abs(y) if x.dtype.kind == "u" else y.real, x.shape).astype(x.dtype)
    )


def apply_operation(operation, rng, x, y):
    """An operation that JAX does not define for this dtype or rank is the identity."""
    with contextlib.suppress(TypeError, ValueError, IndexError, DeprecationWarning):
        return operation(rng, x, convert_like(y, x))
    return x


def apply_control_flow(rng, x, y, depth):
    seeds, count = rng.integers(2**32, size=2), abs(y.ravel()[0].real).astype(int)

    def update_state(x, seed=seeds[0]):
        return convert_like(
            limit_values(apply_step(np.random.default_rng(seed), x, y, depth - 1)), x
        )

    def loop_to_three(loop):
        """It would not end for a count of 0, which the callers guard."""
        return loop(lambda s: s[0] < 3, lambda s: (s[0] + count, update_state(s[1])), (0, x))[1]

    def scan_rows():
        def add_row(carry, row):
            return update_state(carry), convert_like(carry, row)

        carry, rows = lax.scan(add_row, x, y.ravel()[:3], reverse=bool(seeds[1] % 2))
        return jnp.append(carry, convert_like(rows, carry.ravel()))

    variants = [
        lambda: lax.switch(
            count, [update_state, functools.partial(update_state, seed=seeds[1]), jnp.flip], x
        ),
        lambda: lax.cond(count > 0, lambda: loop_to_three(lax.while_loop), lambda: x),
        lambda: lax.cond(count == 0, lambda: x, lambda: loop_to_three(uneven_while_loop)),
        lambda: lax.fori_loop(0, 2, lambda _, x: update_state(x), x),
        lambda: jax.vmap(lambda n: lax.fori_loop(0, n + count, lambda _, x: update_state(x), x))(
            np.arange(2)
        ),
        lambda: jax.checkpoint(update_state)(x),
        scan_rows,
    ]
    return variants[rng.integers(len(variants))]()


def apply_step(rng, x, y, depth):
    if depth and rng.random() < 0.25:
        return apply_control_flow(rng, x, y, depth)
    return apply_operation(EXACT_OPERATIONS[rng.integers(len(EXACT_OPERATIONS))], rng, x, y)


def create_inputs(rng, dtypes, shapes):
    """The last is shared by all runs."""
    sizes = [*((*shape, RUN_COUNT) for shape in shapes[:-1]), shapes[-1]]
    return [
        jnp.asarray(rng.integers(0 if dtype[0] in "ub" else -3, 4, size).astype(jnp.dtype(dtype)))
        for dtype, size in zip(dtypes, sizes, strict=True)
    ]


def assert_matches_single_runs(run_program, inputs):
    *batched, shared = inputs
    flags = [*[True] * len(batched), False]
    actual = jax.jit(lambda *inputs: vmap_trailing(run_program, inputs, flags, RUN_COUNT))(*inputs)
    single, actual = jax.jit(run_program), jax.device_get(actual)
    for run in range(RUN_COUNT):
        expected = single(*(np.asarray(x)[..., run] for x in batched), shared)
        for index, (x, y) in enumerate(zip(actual, jax.device_get(expected), strict=True)):
            assert (x.dtype, x.shape[:-1]) == (y.dtype, y.shape), index
            rtol = 16 * float(jnp.finfo(y.dtype).eps) if jnp.issubdtype(y.dtype, jnp.inexact) else 0
            pair = (np.asarray(z).astype(complex if rtol else object) for z in (x[..., run], y))
            if rtol:
                np.testing.assert_allclose(*pair, rtol=rtol)
            else:
                np.testing.assert_equal(*pair)


@pytest.mark.filterwarnings("ignore:Casting complex values")
@pytest.mark.parametrize("seed", sorted({*range(PROGRAM_COUNT), SCALAR_COTANGENT_SEED}))
def test_random_program_matches_single_runs(seed, capfd):
    rng = np.random.default_rng(seed)
    shapes = [rng.choice([1, 2, 3, 9], rng.integers(3)).tolist() for _ in range(3)]

    def run_program(*values):
        rng, values = np.random.default_rng(seed), list(values)
        for _ in range(8):
            x, y = (values[index] for index in rng.integers(len(values), size=2))
            values.append(limit_values(apply_step(rng, x[..., :9] if x.ndim else x, y, depth=2)))
        rounded = ROUNDED_OPERATIONS[rng.integers(len(ROUNDED_OPERATIONS))]
        return [*values, apply_operation(rounded, rng, values[-1], values[-2])]

    assert_matches_single_runs(run_program, create_inputs(rng, rng.choice(DTYPES, 3), shapes))
    assert not capfd.readouterr().err  # XLA logs there, as when its simplifier is stuck.


def test_every_rule_in_every_dtype_that_it_claims(monkeypatch):
    def record_rule(rule, eqn, operands):
        if (result := rule.apply(eqn, operands)) is not None:
            applied.update((eqn.primitive.name, v.aval.dtype) for v in eqn.invars)
        return result

    def run_program(x, y, shared):
        operations = enumerate([*EXACT_OPERATIONS, *ROUNDED_OPERATIONS])
        # This generator makes every index a shared one, which is the case that has a rule.
        return [
            apply_operation(f, np.random.default_rng(3), x, (y, shared)[i % 2])
            for i, f in operations
        ]

    applied = set()
    for name, rule in list(rules.RULES.items()):
        spy = rule._replace(apply=functools.partial(record_rule, rule))
        monkeypatch.setitem(rules.RULES, name, spy)
    for dtype in map(str, rules.DTYPES):
        inputs = create_inputs(np.random.default_rng(0), [dtype] * 3, [(3, 4)] * 3)
        assert_matches_single_runs(run_program, inputs)
    assert {name for name, _ in applied} == set(rules.RULES)
    for name, rule in rules.RULES.items():
        if rule.dtypes != rules.DTYPES:  # The others hold wherever JAX defines the primitive.
            assert {(name, dtype) for dtype in rule.dtypes} <= applied
