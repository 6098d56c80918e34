"""Requests that no machine could hold are rejected before any work."""

from unittest.mock import Mock

import jax
import numpy as np
import pytest

import nljax as nl

MODEL, COVERAGE = nl.examples.two_by_two()
LARGE = nl.examples.random_instance([2] * 500)


def broadcast_model(*shape):
    """A batch of attackers as broadcast views, which allocate no memory."""
    return jax.tree.map(lambda x: np.broadcast_to(x, shape + x.shape), MODEL)


REQUESTS = {
    "sample": lambda: nl.sample(jax.random.key(0), MODEL, COVERAGE, 10, runs=10**12),
    "model": lambda: nl.NestedLogit(np.ones((10**6, 1, 4)), np.ones((10**6, 4)), 2, MODEL.nests),
    "probs": lambda: broadcast_model(10**12).probs(COVERAGE),
    "runs": lambda: nl.gls(
        np.ones((10**5, 1, 3, 4)), COVERAGE, MODEL.nests, gamma=np.ones((10**6, 2))
    ),
    "coverages": lambda: nl.study(
        *nl.examples.random_instance([2] * 20_000, coverages=200), 10, estimators=["gls"]
    ),
    "cramer_rao": lambda: nl.cramer_rao(broadcast_model(10**12), COVERAGE),
    "design": lambda: nl.design(broadcast_model(10**9)),
    "defend": lambda: nl.defend(broadcast_model(10**12), 1, 0),
    "instance": lambda: nl.examples.random_instance([10**7], coverages=10**6),
}


@pytest.mark.parametrize("name", REQUESTS)
def test_error_states_the_memory_limit(name):
    with pytest.raises(ValueError, match=r"GB of memory, and the limit is the [\d,.]+ GB free"):
        REQUESTS[name]()


def test_limit_is_the_available_host_memory(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: Mock(available=10**8))
    with pytest.raises(ValueError, match=r"results at 40,000 points .* 0\.1 GB free"):
        nl.study(*LARGE, 10, gamma_grid=dict.fromkeys([0, 1], range(1, 201)))
    with pytest.raises(ValueError, match=r"games at once .* 0\.1 GB free"):
        nl.tournament({"": nl.dynamic.Random()}, episodes=10**7)


def test_stderr_memory_estimate_is_close_to_the_xla_allocation(monkeypatch):
    counts = np.asarray(LARGE[0].probs(LARGE[1])) * 1e9
    monkeypatch.setattr("nljax.estimators.batches.require_memory", spy := Mock())
    stderr = jax.jit(lambda n: nl.closed_form(n, LARGE[1], LARGE[0].nests).stderr)
    allocated = stderr.lower(counts).compile().memory_analysis().temp_size_in_bytes
    assert allocated / 1.3 < 8 * spy.call_args.args[1] < 3 * allocated
