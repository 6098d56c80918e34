"""`simulate(trial)` gives what calling `trial` run by run gives, or raises."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random

import nljax as nl

RUN_COUNT = 16


def assert_matches_single_runs(measure, rtol=1e-9):
    expected = [float(measure(random.fold_in(random.key(0), run))) for run in range(RUN_COUNT)]
    result = nl.simulate(lambda key: {"x": measure(key)}, runs=RUN_COUNT, keep=RUN_COUNT)
    np.testing.assert_allclose(result.x_runs, expected, rtol=rtol)


def run_script(source, timeout_seconds):
    return subprocess.check_output(
        [sys.executable, "-c", source], timeout=timeout_seconds, text=True
    )


def compute_int8_dot(key):
    x = random.randint(key, (50,), 0, 100, jnp.int8)
    return jnp.dot(x, x, preferred_element_type=jnp.int32)


def compute_bfloat16_dot(key):
    x = random.uniform(key, (2000,), jnp.bfloat16)
    return (x @ x).astype(float)


def compute_float32_mean(key):
    return (random.bernoulli(key, 0.5, (100_000,)) * jnp.float32(0.1)).mean()


def count_boolean_paths(key):
    adjacency = random.bernoulli(key, 0.3, (4, 4))
    return (adjacency @ adjacency).sum()


def sum_mutable_array(key):
    reference = jax.new_ref(jnp.zeros(2))
    reference[0] = random.uniform(key)
    return reference[...].sum()


@pytest.mark.parametrize(
    ("measure", "rtol"),
    [
        (compute_int8_dot, 0),
        (compute_bfloat16_dot, 2e-2),
        (compute_float32_mean, 1e-5),
        (count_boolean_paths, 0),
        (sum_mutable_array, 1e-9),
    ],
)
def test_simulate_matches_single_runs(measure, rtol):
    assert_matches_single_runs(measure, rtol)


def test_digest_includes_constants_inside_custom_root():
    def create_measure(weights):
        compute_total = jax.jit(lambda u: (weights * u).sum())

        def find_root(key):
            u = random.uniform(key)
            return lax.custom_root(
                lambda y: y - compute_total(u), 0.0, lambda f, y: y - f(y), lambda g, y: y / g(1.0)
            )

        return find_root

    assert_matches_single_runs(create_measure(np.array([1.0, 1.0])))
    assert_matches_single_runs(create_measure(np.array([10.0, 10.0])))


def test_guarded_while_loop_inside_scan_terminates():
    source = """
import jax, nljax as nl
from jax import lax
def double_until_ten(x):
    loop = lambda: lax.while_loop(lambda s: s < 10, lambda s: 2 * s, x)
    return lax.cond(x > 0, loop, lambda: 0.0)
def trial(key):
    draws = jax.random.normal(key, (3,))
    return {"x": lax.scan(lambda total, x: (total + double_until_ten(x), None), 0.0, draws)[0]}
print(nl.simulate(trial, runs=8).x.item())
"""
    assert 0 < float(run_script(source, timeout_seconds=40)) < 60


@pytest.mark.skipif(
    sys.platform != "linux" or jax.default_backend() != "cpu",
    reason="It reads the peak host memory.",
)
def test_shared_matrix_is_not_broadcast_to_every_run():
    source = """
import jax, numpy as np, nljax as nl
matrix = np.random.default_rng(0).normal(size=(256, 4000))
nl.simulate(lambda key: {"x": (matrix @ jax.random.normal(key, (4000,))).max()}, runs=2048)
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    assert int(run_script(source, timeout_seconds=120)) < 800_000  # In kB; 257 rows take 410,000.


def test_cache_key_includes_lowering_options():
    def is_product_positive(key):
        return jnp.prod(1e-80 * random.uniform(key, (4,), minval=1, maxval=2)) > 0

    def run_simulation():
        return nl.simulate(lambda key: {"x": is_product_positive(key)}, runs=8).x.item()

    assert run_simulation() == 0
    jax.config.update("jax_cpu_flush_subnormals", False)
    try:
        assert run_simulation() == 1
    finally:
        jax.config.update("jax_cpu_flush_subnormals", True)


def test_public_functions_allow_strict_rank_promotion():
    model, coverage = nl.examples.random_instance([2, 2], coverages=7)
    game, _ = nl.dynamic.random_game(random.key(0), (1,), 2, 2, 2)
    with jax.numpy_rank_promotion("raise"):
        counts = nl.sample(random.key(0), model, coverage, 100, runs=2)
        assert (counts.sum(-1) == 100).all()
        assert nl.log_likelihood(model, counts, coverage).shape == (2,)
        assert jax.tree.map(lambda x: x[None], model).normalized().is_rum.all()
        assert nl.study(model, coverage, 100, runs=2, estimators=["gls"]).failed == 0
        assert jax.eval_shape(lambda: nl.dynamic.Optimistic().start(random.key(0), game, 10))


def draw_uniform(key):
    return {"x": random.uniform(key, (3,))[1]}


def test_checkpoint_does_not_mix_threefry_variants(tmp_path):
    nl.simulate(draw_uniform, runs=10, checkpoint=tmp_path / "checkpoint")
    with jax.threefry_partitionable(False), pytest.raises(ValueError, match="JAX's configuration"):
        nl.simulate(draw_uniform, runs=20, checkpoint=tmp_path / "checkpoint")


def test_simulate_applies_threefry_context_manager():
    with jax.threefry_partitionable(False):
        expected = [draw_uniform(random.fold_in(random.key(0), run))["x"] for run in range(4)]
        for executor in (None, ThreadPoolExecutor(1)):
            result = nl.simulate(draw_uniform, runs=4, keep=4, executor=executor)
            np.testing.assert_allclose(result.x_runs, expected)


def test_replay_matches_kept_run_with_rbg_key():
    def draw_with_rbg(key):
        return {"x": random.normal(random.key(random.bits(key, dtype="uint32"), impl="rbg"))}

    expected = nl.simulate(draw_with_rbg, runs=8, keep=8).x_runs[3].item()
    assert nl.simulate(draw_with_rbg, only=3).x.item() == pytest.approx(expected)


def test_a_named_study_does_not_mix_threefry_variants(paper, tmp_path):
    nl.study(*paper, 100, runs=10, checkpoint=tmp_path / "checkpoint")
    with jax.threefry_partitionable(False), pytest.raises(ValueError, match="JAX's configuration"):
        nl.study(*paper, 100, runs=20, checkpoint=tmp_path / "checkpoint")


def test_digest_includes_constants_inside_custom_linear_solve():
    def create_measure(weights):
        multiply = jax.jit(lambda x: (weights * x).sum())
        return lambda key: lax.custom_linear_solve(
            multiply, random.uniform(key), lambda matvec, b: b / matvec(1.0)
        )

    for weight in (1.0, 10.0):
        assert_matches_single_runs(create_measure(np.full(2, weight)))


def test_guarded_loops_terminate_inside_primitives_without_a_rule():
    source = """
import jax, nljax as nl
from jax import lax
def double_until_ten(x):
    return lax.while_loop(lambda s: s < 10, lambda s: 2 * s, x)
def add_guard(function):
    return lambda x: lax.cond(x <= 0, lambda _: 10.0, function, x)
def wrap_in_custom_vjp(function):
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda x: (function(x), None), lambda _, cotangent: (cotangent,))
    return wrapped
def trial(key, run):
    x = jax.random.normal(key)
    never = lax.cond(run >= 0, lambda: 10.0, lambda: double_until_ten(0.0))
    inside = wrap_in_custom_vjp(add_guard(double_until_ten))(x)
    outside = add_guard(wrap_in_custom_vjp(double_until_ten))(x)
    return {"x": (inside == outside) & (inside >= never)}
print(nl.simulate(trial, runs=8).x.item())
"""
    assert float(run_script(source, timeout_seconds=60)) == 1


def test_a_ref_shared_by_runs_is_rejected():
    total = jax.new_ref(jnp.zeros(()))
    with pytest.raises(ValueError, match=r"cannot share a jax\.Ref"):
        nl.simulate(lambda key: {"x": total[...]})
