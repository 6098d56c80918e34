import jax
import jax.numpy as jnp
import numpy as np

import nljax as nl
from nljax.choice.probabilities import compute_choice
from tests.references import numpy_reference as reference

NESTS = [0, 0, 1, 1]


def test_nested_log_probs_with_a_target_or_a_whole_nest_unavailable(paper):
    model, coverage = paper
    utility = model.utility(coverage)
    available = np.array([[1, 1, 1, 1], [1, 0, 1, 1], [0, 0, 1, 1]], bool)
    c = np.where(available, model.c, -200)
    rows = zip(np.array(coverage), c, strict=True)
    w, gamma = np.array(model.w), np.array(model.gamma)
    expected = [reference.compute_probs(x, w, c, gamma, np.array(NESTS)) for x, c in rows]
    masked_utility = np.where(available, utility, -np.inf)
    for arguments in [(utility, gamma, NESTS, available), (masked_utility, gamma, NESTS)]:
        log_probs = nl.nested_log_probs(*arguments)
        np.testing.assert_allclose(np.exp(log_probs), expected, atol=1e-14)
        np.testing.assert_array_equal(log_probs == -np.inf, ~available)
    gradient = jax.grad(lambda g: nl.nested_log_probs(utility, g, NESTS, available)[:, 3].sum())
    assert np.isfinite(jax.jit(gradient)(gamma)).all()


def test_compute_choice_gives_unavailable_targets_probability_zero():
    nests, utility = nl.Nests.of([0, 0, 1, 2]), jnp.asarray(np.log([9, 5, 7, 2]))
    available = jnp.array([True, False, False, True])
    choice = jax.jit(compute_choice)(utility, jnp.full(3, 0.5), nests, available=available)
    np.testing.assert_allclose(np.exp(choice.log_probs), np.array([3, 0, 0, 2**0.5]) / (3 + 2**0.5))
