import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import nljax as nl
from nljax.montecarlo import provenance

SETTINGS = {}


def read_global(key, run):
    table = jax.jit(lambda: jnp.asarray(SETTINGS["table"]))()
    return {"x": table[run % 2000] + SETTINGS["rare"] * (run == 900)}


@pytest.mark.parametrize("change", [{"rare": 1.0}, {"table": 1.0 * (np.arange(2000) == 900)}])
def test_digest_covers_operations_and_constants(change, tmp_path, monkeypatch):
    SETTINGS.update(table=np.zeros(2000), rare=0.0)
    simulate = functools.partial(nl.simulate, read_global, checkpoint=tmp_path / "checkpoint")
    assert simulate(runs=1000).x == 0
    SETTINGS.update(change)
    assert nl.simulate(read_global, runs=1000).x == 0.001
    with pytest.raises(ValueError, match="a function that computes something else"):
        simulate(runs=1000)

    # Another JAX may trace the same function differently, so a changed digest proves nothing.
    monkeypatch.setattr(provenance, "get_versions", lambda: {"nljax": "9", "jax": "9"})
    with pytest.warns(UserWarning, match="your function may have given other answers"):
        assert simulate(runs=1000).x == 0
    with pytest.raises(ValueError, match="no runs can be added"):
        simulate(runs=2000)


def test_callback_is_recompiled_and_identified_by_its_first_runs(tmp_path):
    def simulate_constant(value, **options):
        def call_host(key, run):
            call = functools.partial(jax.pure_callback, vmap_method="expand_dims")
            return {"x": call(lambda run: 0 * run + value, run, run)}

        return nl.simulate(call_host, runs=3, **options).x

    checkpoint = tmp_path / "checkpoint"
    assert (simulate_constant(1, checkpoint=checkpoint), simulate_constant(2)) == (1, 2)
    assert simulate_constant(1, checkpoint=checkpoint) == 1
    with pytest.raises(ValueError, match="a function that computes something else"):
        simulate_constant(2, checkpoint=checkpoint)
