"""If one of these fails on a new JAX, update the function of that name in `jax_internals.py`."""

import ast
import gc
from pathlib import Path
from unittest.mock import Mock

import jax
import numpy as np
from jax.sharding import PartitionSpec

import nljax as nl
from nljax._backend import jax_internals
from nljax._backend.threads import ThreadPool


def test_is_tracing_sees_a_transformation_that_traces_no_argument():
    assert not jax_internals.is_tracing()
    assert jax.jit(jax_internals.is_tracing)()


def test_get_config_and_use_config_carry_options_to_another_thread():
    with jax.threefry_partitionable(False), ThreadPool(1) as pool:
        config = dict(pool.submit(jax_internals.get_config).result())
    assert (config["jax_threefry_partitionable"], config["jax_enable_x64"]) == (False, True)


def test_get_device_fingerprint_is_an_integer():
    assert isinstance(jax_internals.get_device_fingerprint(jax.devices()[0]), int)


def test_get_varying_axes_and_set_varying_axes_inside_shard_map():
    def check_axes(x):
        assert jax_internals.get_varying_axes(x) == {"runs"}
        assert not jax_internals.get_varying_axes(jax_internals.set_varying_axes(x, frozenset()))
        return x

    mesh, spec = jax.sharding.Mesh(jax.devices()[:1], "runs"), PartitionSpec("runs")
    jax.eval_shape(jax.shard_map(check_axes, mesh=mesh, in_specs=spec, out_specs=spec), np.ones(2))


def test_no_other_module_imports_private_parts_of_jax():
    for path in set(Path(nl.__file__).parent.rglob("*.py")) - {Path(jax_internals.__file__)}:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                for name in (prefix + alias.name for alias in node.names):
                    assert not name.startswith(("jax._src", "jax.interpreters", "jaxlib.")), path


def test_a_changed_global_leaves_the_users_caches_and_collector_alone(monkeypatch, compilations):
    class Scaled(nl.Attacker):
        slope: float

        def log_probs(self, coverage):
            return jax.nn.log_softmax(scale * self.slope * coverage)

    monkeypatch.setattr(gc, "disable", Mock(side_effect=AssertionError))
    double, coverage = jax.jit(lambda x: 2 * x), np.array([[0.0, 1.0]])
    for scale in (1.0, 2.0):
        compilations.clear()
        double(1.0)
        fit = nl.mle(np.exp(coverage), coverage, Scaled(0.0))
        np.testing.assert_allclose(fit.model.slope, 1 / scale, rtol=1e-6)
        assert ("jit(<lambda>)" in compilations) == (scale == 1)


def test_result_of_a_deserialized_executable_can_be_differentiated():
    from jax.experimental.serialize_executable import deserialize_and_load, serialize

    compiled = jax.jit(lambda: jax.numpy.arange(3.0)).lower().compile()
    result = deserialize_and_load(*serialize(compiled), execution_devices=jax.devices()[:1])()
    assert jax.grad(lambda x: x @ x)(result).tolist() == [0, 2, 4]
