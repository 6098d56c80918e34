import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

import nljax as nl
from tests.references import numpy_reference as reference

VALID_ARGUMENTS = {"w": [1, 2, 3], "c": [0, 0, 0], "gamma": [2, 1], "nests": [0, 0, 1]}


def test_probs_match_equation_21(paper):
    model, coverage = paper
    equation_21 = [
        [0.1362, 0.4195, 0.3204, 0.1239],
        [0.1041, 0.4014, 0.3800, 0.1145],
        [0.1917, 0.3492, 0.2911, 0.1680],
    ]
    np.testing.assert_allclose(model.probs(coverage), equation_21, atol=5e-5)


@given(st.integers(0, 10**6), st.sampled_from([(0,) * 5, (1, 0, 2, 1, 1), (4, 2, 0, 1, 3)]))
def test_any_nests_match_the_reference_and_gamma_one_is_the_logit(seed, nests):
    rng = np.random.default_rng(seed)
    w, c, coverage = 3 * rng.normal(size=5), rng.normal(size=5), rng.random((2, 5))
    gamma = rng.uniform(0.3, 9, max(nests) + 1)
    model = nl.NestedLogit(w, c, gamma, nests)
    np.testing.assert_allclose(
        model.probs(coverage), reference.compute_probs(coverage, w, c, gamma, np.array(nests))
    )
    np.testing.assert_allclose(model.normalized().probs(coverage), model.probs(coverage))
    np.testing.assert_allclose(
        nl.NestedLogit(w, c, 1, nests).probs(coverage), softmax(w * coverage + c, axis=1)
    )


def test_extreme_models_keep_finite_log_probabilities_and_gradients():
    model = nl.NestedLogit([1e4, -1e4, 0, 0], [0, 0, 1e4, 1e4], [1e3, 1e3], [0, 0, 1, 1])
    coverage = jnp.ones(4)
    np.testing.assert_allclose(model.probs(coverage).sum(), 1, rtol=1e-12)
    assert np.isfinite(model.log_probs(coverage)).all()
    gradient = jax.jit(jax.jacrev(nl.NestedLogit.log_probs, (0, 1)))(model, coverage)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


def test_model_batch_axes_precede_coverage_axes(paper):
    model, coverage = paper
    gammas = np.random.default_rng(0).uniform(0.5, 3, (5, 2))
    batch = nl.NestedLogit(model.w, model.c, gammas, model.nests)
    mapped = jax.vmap(lambda g: nl.NestedLogit(model.w, model.c, g, model.nests).probs(coverage))
    assert batch.probs(coverage).shape == (5, 3, 4)
    np.testing.assert_allclose(batch.probs(coverage), jax.jit(mapped)(gammas))
    np.testing.assert_array_equal(batch.is_rum, (gammas >= 1).all(1))


def test_named_nests_take_gamma_by_name():
    model = nl.NestedLogit([1, 2, 3], [0, 0, 0], {"air": 3}, ["sea", "air", "air"])
    assert model.gamma.tolist() == [1, 3]
    assert not jax.tree.leaves(model.nests)
    assert hash(model.nests) == hash(nl.Nests.of(["sea", "air", "air"]))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"w": [1, 2]}, r"w needs one entry per target \(3\)"),
        ({"c": [0, np.nan, 0]}, r"c must be finite, but c\[1\] is nan"),
        ({"c": [0, "1", 0]}, "c must hold real numbers"),
        ({"w": [[1, 2, 3], [1]]}, "rows of different lengths"),
        ({"w": np.ones((2, 3)), "c": np.ones((4, 3))}, "must broadcast"),
        ({"gamma": [0, 1]}, "gamma must be above 0"),
        ({"gamma": [1, 1, 1]}, "one entry per nest"),
        ({"nests": [0, 0, 2]}, "No target is in nest 1"),
        ({"nests": [0, 0.5, 1]}, "whole number"),
        ({"nests": ["a", "a", "b"]}, "as a mapping"),
        ({"nests": ["air", "air", "b"], "gamma": {"Air": 2}}, "did you mean 'air'"),
        ({"nests": ["a", "a", "b"], "gamma": {"b": 2}}, "no value for nest 'a'"),
    ],
)
def test_invalid_arguments_are_rejected(overrides, message):
    with pytest.raises(ValueError, match=message):
        nl.NestedLogit(**VALID_ARGUMENTS | overrides)


def test_coverage_outside_the_unit_interval_is_rejected():
    with pytest.raises(ValueError, match=r"between 0 and 1, but coverage\[2\] is 1.5"):
        nl.NestedLogit(**VALID_ARGUMENTS).probs([0, 1, 1.5])


def test_32_bit_mode_is_rejected(paper):
    with jax.enable_x64(False), pytest.raises(ValueError, match="jax_enable_x64"):
        paper[0].probs(paper[1])
