"""The backend changes no answer: each function of one run is compared with `jax.vmap` or NumPy."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from nljax._backend import batching
from nljax._backend.batching import map_runs
from nljax._backend.interpreter import uneven_while_loop

WIDTH, WORK = 4, 10**6


def compute_scaled_product(scale, run):
    table, vector, absent = run
    assert absent is None
    return scale * table @ vector


@pytest.mark.parametrize("batch", [(), (3,), (4,), (11,), (5, 7)])
def test_values_and_gradients_match_numpy_for_every_batch_shape(batch):
    rng = np.random.default_rng(0)
    table, vector = rng.random((*batch, 2, 3)), rng.random((*batch[-1:], 3))
    expected = np.einsum("...kn,...n->...k", table, vector)

    def map_product(scale):
        run = table, np.array(vector, ndmin=len(batch) + 1), None
        return map_runs(compute_scaled_product, jnp.asarray(scale), run, len(batch), WIDTH, WORK)

    np.testing.assert_allclose(map_product(2.0), 2 * expected)
    np.testing.assert_allclose(jax.jit(map_product)(2.0), 2 * expected)
    np.testing.assert_allclose(
        jax.vmap(map_product)(jnp.array([1.0, 2.0])), [expected, 2 * expected]
    )
    np.testing.assert_allclose(
        jax.grad(lambda scale: map_product(scale).sum())(2.0), expected.sum()
    )


def apply_indexing(x):
    gathered = x[np.array([2, 0, 2, 1, 1])].T[::2].at[np.array([0, 0])].add(x[0, 0])
    updated = lax.dynamic_update_slice_in_dim(x, x[:1] ** 2, x[:, 0].argmax(), 0)
    return gathered, updated, x[x[0].argmin()], jnp.concatenate(jnp.split(x, 2, axis=1)).ravel()


def apply_reductions(x):
    return x.sum(), x.max(0), x.min(1), (x > 0.5).any(1), (x > 0.1).all(), x @ x.T, jnp.log(x)


def apply_primitives_without_rules(x):
    return jnp.sort(x, axis=1), jnp.cumsum(x, axis=0), jnp.sin(x), jnp.pad(x, 1)


def apply_branches(x):
    choices = [
        lambda: x,
        lambda: jnp.ones_like(x),
        lambda: lax.cond(x[1, 1] > 0.5, abs, jnp.exp, x),
    ]
    return lax.switch((3 * x[0, 0]).astype(int), choices)


def apply_loops(x):
    def should_continue(state):
        return state[1] > x[0, 0] ** 8

    def halve_state(state):
        return state[0] + 1, lax.fori_loop(0, 2, lambda _, y: y * jnp.sqrt(x[1, 1]), state[1]) / 2

    def run_guarded_loop():
        """It would not terminate in a run whose guard is false."""
        return lax.while_loop(lambda y: y < 1, lambda y: y + x[2, 2] - 0.5, 0.0 * x[0, 0])

    start = jnp.array(0), jnp.ones(())
    shared = lax.while_loop(lambda state: state[0] < 3, halve_state, start)
    cumulative = lax.scan(lambda total, row: (total + row, total), x[0], x)
    guarded = lax.cond(x[2, 2] > 0.6, run_guarded_loop, lambda: x[0, 0])
    per_run = [
        loop(should_continue, halve_state, start) for loop in (lax.while_loop, uneven_while_loop)
    ]
    return per_run, shared, cumulative, guarded


@pytest.mark.parametrize(
    "function",
    [apply_indexing, apply_reductions, apply_primitives_without_rules, apply_branches, apply_loops],
)
def test_trailing_batch_axis_matches_single_runs(function):
    runs = np.random.default_rng(0).random((100, 3, 4))
    actual = map_runs(lambda _, x: function(x), None, runs, 1, 64, 1)
    chex.assert_trees_all_close(actual, lax.map(function, runs), rtol=1e-13)


def test_threads_inherit_a_scoped_enable_x64():
    table = np.full((20, 1, 1), 1 + 2**-40)
    jax.config.update("jax_enable_x64", False)
    try:
        with jax.enable_x64(True):
            actual = map_runs(
                compute_scaled_product, 1, (table, np.ones((1, 1)), None), 1, WIDTH, WORK
            )
    finally:
        jax.config.update("jax_enable_x64", True)
    np.testing.assert_array_equal(actual, table[..., 0])


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="A GPU's results stay on it.")
@pytest.mark.parametrize("runs", [20, 21, 22, 23, 1000])
def test_threaded_results_reach_jax_without_a_copy_and_can_be_donated(runs, monkeypatch):
    outputs, run_threaded = [], batching._run_threaded

    def record_outputs(*arguments):
        outputs.append(run_threaded(*arguments))
        return outputs[0]

    monkeypatch.setattr(batching, "_run_threaded", record_outputs)
    table = np.random.default_rng(0).random((runs, 1, 1))
    actual = map_runs(compute_scaled_product, 1, (table, np.ones((1, 1)), None), 1, WIDTH, WORK)
    assert actual.unsafe_buffer_pointer() == outputs[0].ctypes.data
    np.testing.assert_array_equal(jax.jit(jnp.negative, donate_argnums=0)(actual), -table[..., 0])
