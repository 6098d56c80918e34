"""Estimators, plans and games on arrays that are sharded across two devices."""

import os
import subprocess
import sys

TWO_DEVICE_SCRIPT = """
import jax, numpy as np, nljax as nl
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

model, coverage = nl.examples.two_by_two()
counts = np.random.default_rng(0).multinomial(10**6, model.probs(coverage), (6, 3)).astype(float)

def compute_plan_value(counts):
    fit = nl.mle(counts, coverage, model.nests, gamma=model.gamma)
    plan = nl.defend(fit.model, [4, 2, 5, 3], [-6, -3, -7, -2], certify=False)
    return plan.value

expected = compute_plan_value(counts)
mesh = jax.make_mesh((2,), ("runs",), (AxisType.Explicit,))
sharded = jax.device_put(counts, NamedSharding(mesh, P("runs")))
specs = {"mesh": mesh, "in_specs": P("runs"), "out_specs": P("runs")}
mapped = jax.jit(jax.shard_map(compute_plan_value, **specs))
for actual in (compute_plan_value(sharded), mapped(sharded)):
    assert actual.sharding.shard_shape((6,)) == (3,), actual.sharding
    np.testing.assert_allclose(actual, expected, rtol=1e-7)

@jax.vmap
def compute_rewards(key):
    game, theta = nl.dynamic.random_game(key, (1,), 2, 2, 2)
    history = nl.dynamic.play(key, game, theta, nl.dynamic.Random(), 5)
    return history.reward * nl.schedule(key, coverage[0], 5).argmax(1)

keys = jax.random.split(jax.random.key(0), 2)
mapped = jax.jit(jax.shard_map(compute_rewards, **specs))
actual = mapped(jax.device_put(keys, NamedSharding(mesh, P("runs"))))
np.testing.assert_allclose(actual, jax.jit(compute_rewards)(keys))
"""


def test_sharded_arrays_and_shard_map_match_a_single_device():
    flags = os.environ["XLA_FLAGS"] + " --xla_force_host_platform_device_count=2"
    environment = os.environ | {"XLA_FLAGS": flags, "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", TWO_DEVICE_SCRIPT], env=environment, check=True)
