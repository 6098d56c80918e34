"""Custom attackers, compared with the equivalent `NestedLogit` and with SciPy."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxtyping import Int
from scipy import special, stats

import nljax as nl
from nljax.choice.attacker import get_batch_shape, infer_leading_batch_axis
from tests.references import numpy_reference as reference

KEY, NESTS = jax.random.key(0), [0, 0, 1, 1]
SCALE = 1
REWARD, PENALTY = np.array([4, 2, 5, 3]), np.array([-6, -3, -7, -2])


class FixedGamma(nl.Attacker):
    """The paper's attacker with its γ known. A shift of every c changes nothing."""

    w: jax.Array
    c: jax.Array

    def log_probs(self, coverage):
        return nl.nested_log_probs(self.w * coverage + self.c, [1.5, 2], NESTS)


class SqrtLogit(nl.Attacker):
    """Its slope is infinite at a coverage of 0."""

    deterrence: float

    def log_probs(self, coverage):
        return jax.nn.log_softmax(
            jnp.array([1.0, 0.5, -1.0]) - self.deterrence * jnp.sqrt(coverage)
        )


class SqrtNested(nl.Attacker):
    deterrence: float
    value: jax.Array

    def log_probs(self, coverage):
        return nl.nested_log_probs(self.value - self.deterrence * jnp.sqrt(coverage), 2, NESTS)


SQRT_NESTED = SqrtNested(3.0, jnp.array([1, 0.5, 0, 0.2]))
COVERAGE = np.random.default_rng(0).random((4, 4))
"""Coverages with K = N, against which a batch of 4 attackers would broadcast."""


def compute_expected_probs(deterrence, value):
    """`SqrtNested.probs(COVERAGE)` in NumPy."""
    utility = np.asarray(value) - float(deterrence) * np.sqrt(COVERAGE)
    return reference.compute_probs(
        utility, np.ones(4), np.zeros(4), np.full(2, 2.0), np.array(NESTS)
    )


def stack_attackers(attackers):
    return jax.tree.map(lambda *leaves: jnp.array(leaves), *attackers)


@pytest.fixture
def fixed_gamma(paper):
    return FixedGamma(paper[0].w, paper[0].c)


def test_custom_attacker_samples_the_same_counts_and_matches_scipy_likelihood(paper, fixed_gamma):
    model, coverage = paper
    counts = np.array(nl.sample(KEY, fixed_gamma, coverage, 50, runs=5))
    np.testing.assert_array_equal(counts, nl.sample(KEY, model, coverage, 50, runs=5))
    coefficient = special.gammaln(51) - special.gammaln(counts + 1).sum(-1)
    expected = (stats.multinomial.logpmf(counts, 50, model.probs(coverage)) - coefficient).sum(-1)
    for attacker in (fixed_gamma, model):
        np.testing.assert_allclose(nl.log_likelihood(attacker, counts, coverage), expected)


def test_unidentified_direction_keeps_its_start_value_and_has_infinite_stderr(paper):
    model, coverage = paper
    counts = np.random.default_rng(0).multinomial(10**4, model.probs(coverage), (3, 3))
    counts[2, :, 1] = 0
    fit = nl.mle(counts, coverage, FixedGamma(jnp.zeros(4), jnp.full(4, 7.0)))
    expected = nl.mle(counts, coverage, NESTS, gamma=model.gamma)
    assert fit.status.tolist() == expected.status.tolist() == [0, 0, nl.Status.NO_MAXIMUM]
    np.testing.assert_allclose(fit.model.w, expected.model.w, atol=1e-5)
    np.testing.assert_allclose(fit.log_likelihood, expected.log_likelihood)
    np.testing.assert_allclose(fit.model.c[:2].mean(1), 7)
    assert isinstance(fit.stderr, FixedGamma)
    np.testing.assert_allclose(fit.stderr.w, expected.stderr.w, rtol=1e-5)
    assert np.isinf(fit.stderr.c[:2]).all()
    assert fit.model[1].w.tolist() == fit[1].model.w.tolist() == fit.model.w[1].tolist()


def test_a_batched_fit_keeps_its_batch_axis_when_runs_equal_periods_and_targets():
    counts = nl.sample(KEY, SQRT_NESTED, COVERAGE, 100, runs=4)
    fit = nl.mle(counts, COVERAGE, SqrtNested(1.0, jnp.zeros(4)))
    assert jax.tree.structure(fit.model) == jax.tree.structure(SQRT_NESTED)
    np.testing.assert_allclose(nl.log_likelihood(fit.model, counts, COVERAGE), fit.log_likelihood)
    runs = zip(*jax.device_get(jax.tree.leaves(fit.model)), strict=True)
    expected = np.array([compute_expected_probs(*run) for run in runs])
    np.testing.assert_allclose(fit.model.probs(COVERAGE), expected)
    np.testing.assert_allclose(fit[2].model.probs(COVERAGE), expected[2])
    np.testing.assert_allclose(
        nl.log_likelihood(fit.model, counts[0, 0], COVERAGE[0]),
        np.log(expected[:, 0]) @ counts[0, 0],
    )
    samples = np.arange(1, 5) * 10**10
    shares = nl.sample(KEY, fit.model, COVERAGE, samples) / samples[:, None]
    np.testing.assert_allclose(shares, expected, atol=1e-4)
    with pytest.raises(ValueError, match=r"one SqrtNested, not a batch of shape \(4,\)"):
        nl.mle(counts, COVERAGE, fit.model)


def test_a_batch_of_scalars_differs_from_one_parameter_per_target():
    deterrences, coverage = jnp.array([1.0, 2, 3]), COVERAGE[0, :3]
    utility = np.array([1, 0.5, -1]) - deterrences[:, None] * np.sqrt(coverage)
    compute_probs = jax.jit(lambda model: model.probs(coverage))
    for batch in (jax.vmap(SqrtLogit)(deterrences), stack_attackers(map(SqrtLogit, deterrences))):
        np.testing.assert_allclose(compute_probs(batch), special.softmax(utility, 1))
    np.testing.assert_allclose(
        compute_probs(SqrtLogit(deterrences)), special.softmax(utility.diagonal())
    )


def test_a_batch_may_have_several_axes_and_shared_leaves():
    deterrences = jnp.arange(8.0).reshape(2, 4)
    batch = eqx.tree_at(lambda model: model.deterrence, SQRT_NESTED, deterrences)
    expected = [
        [compute_expected_probs(x, SQRT_NESTED.value) for x in row] for row in deterrences.tolist()
    ]
    np.testing.assert_allclose(batch.probs(COVERAGE), expected)
    np.testing.assert_allclose(batch[1, 2].probs(COVERAGE), expected[1][2])
    mapped = jax.vmap(lambda model: model.probs(COVERAGE), (SqrtNested(0, None),))(batch)
    np.testing.assert_allclose(mapped, expected)


def test_a_batched_subclass_of_nested_logit_is_mapped(paper):
    class Linear(nl.NestedLogit):
        def log_probs(self, coverage):
            return jax.nn.log_softmax(self.w * coverage + self.c)

    expected = special.softmax(-COVERAGE[:, None] * COVERAGE + np.array(paper[0].c), -1)
    np.testing.assert_allclose(Linear(-COVERAGE, paper[0].c, 1, NESTS).probs(COVERAGE), expected)


def test_a_study_takes_a_batch_as_its_attacker_dimension():
    attackers = [SqrtNested(deterrence, SQRT_NESTED.value) for deterrence in (1.0, 2.0, 3.0, 4.0)]
    options = {"nests": NESTS, "estimators": ["closed_form"], "runs": 2}
    result = nl.study(stack_attackers(attackers), COVERAGE[:3], 1000, **options)
    expected = [compute_expected_probs(x.deterrence, x.value)[:3].min() for x in attackers]
    np.testing.assert_allclose(result.rho, expected)


@pytest.mark.parametrize("deterrence", [1, np.int32(1), jnp.array(1)])
def test_an_integer_start_in_a_float_field_is_fitted(deterrence):
    counts = 10**4 * compute_expected_probs(SQRT_NESTED.deterrence, SQRT_NESTED.value)
    fit = nl.mle(counts, COVERAGE, SqrtNested(deterrence, jnp.zeros(4)))
    np.testing.assert_allclose(fit.model.deterrence, 3, rtol=1e-6)


def test_an_integer_array_is_rejected_unless_it_is_an_index_or_annotated_as_data():
    class Grouped(nl.Attacker):
        slopes: jax.Array
        group: jax.Array
        power: int
        size: Int[jax.Array, " N"]

        def log_probs(self, coverage):
            return jax.nn.log_softmax(self.slopes[self.group] * coverage**self.power + self.size)

    data = jnp.array(NESTS), 2, jnp.array([0, 1, 1, 0])
    counts = 10**4 * Grouped(jnp.array([-1.0, -2]), *data).probs(COVERAGE)
    fit = nl.mle(counts, COVERAGE, Grouped(jnp.zeros(2), *data))
    np.testing.assert_allclose(fit.model.slopes, [-1, -2], rtol=1e-6)
    with pytest.raises(ValueError, match=r"SqrtNested\.value has an integer type"):
        nl.mle(counts, COVERAGE, SqrtNested(1.0, jnp.array([0, 0, 0, 0])))


def test_defend_finds_the_certified_plan_but_claims_no_bound(paper, fixed_gamma):
    custom = FixedGamma(-abs(fixed_gamma.w), fixed_gamma.c)
    built_in = nl.NestedLogit(custom.w, custom.c, paper[0].gamma, NESTS)
    plan, certified = (nl.defend(attacker, REWARD, PENALTY) for attacker in (custom, built_in))
    np.testing.assert_allclose(plan.coverage, certified.coverage, atol=1e-5)
    assert plan.upper_bound == np.inf > certified.upper_bound


def test_defend_handles_an_infinite_gradient_at_a_limit():
    attacker, penalty = SqrtLogit(2.0), np.array([-6, -3, -0.1])
    steps = np.linspace(0, 1, 41)
    grid = np.stack(np.meshgrid(steps, steps, steps), -1).reshape(-1, 3)
    grid = grid[grid.sum(1) <= 1]
    probs = special.softmax(np.array([1.0, 0.5, -1.0]) - 2 * np.sqrt(grid), axis=1)
    best = (probs * (grid + (1 - grid) * penalty)).sum(1).max()
    plan = nl.defend(attacker, np.ones(3), penalty)
    assert plan.coverage[2] == 0
    assert best <= plan.value < best + 0.01


def test_nested_logit_only_functions_reject_custom_attackers_by_name(paper, fixed_gamma):
    class Quadratic(nl.NestedLogit):
        def log_probs(self, coverage):
            return super().log_probs(coverage**2)

    model, coverage = paper
    counts = np.ones((3, 4))
    for attacker in (fixed_gamma, Quadratic(model.w, model.c, model.gamma, NESTS)):
        name = type(attacker).__name__
        for estimator in (nl.closed_form, nl.gls):
            with pytest.raises(ValueError, match=f"{estimator.__name__} takes a N.*not a {name}"):
                estimator(counts, coverage, attacker)
        with pytest.raises(ValueError, match=f"certificate takes a NestedLogit, not a {name}"):
            nl.defend(attacker, REWARD, PENALTY, certify=True)
    with pytest.raises(ValueError, match="gamma is for a NestedLogit"):
        nl.mle(counts, coverage, fixed_gamma, gamma=2)


def test_mle_detects_a_changed_global(monkeypatch):
    class Scaled(nl.Attacker):
        w: float

        def log_probs(self, coverage):
            return jax.nn.log_softmax(SCALE * self.w * coverage)

    for scale in (1, 2):
        monkeypatch.setitem(globals(), "SCALE", scale)
        fit = nl.mle([[100, 300]], [[0, 1.0]], Scaled(0.0))
        np.testing.assert_allclose(fit.model.w, np.log(3) / scale, rtol=1e-6)


def test_defend_detects_a_changed_global_when_payoff_shapes_differ(monkeypatch):
    class Scaled(nl.Attacker):
        w: jax.Array

        def log_probs(self, coverage):
            return jax.nn.log_softmax(SCALE * self.w * coverage)

    attacker = Scaled(np.array([-1.0, -2]))
    before = nl.defend(attacker, 0, -1).value
    monkeypatch.setitem(globals(), "SCALE", -3)
    plan = nl.defend(attacker, [0, 0], [-1, -1])
    np.testing.assert_allclose(plan.value, attacker.probs(plan.coverage) @ (plan.coverage - 1))
    assert plan.value > before + 0.1


def test_unnormalized_probabilities_are_rejected(paper):
    class Unnormalized(nl.Attacker):
        w: float

        def log_probs(self, coverage):
            return self.w * coverage

    with pytest.raises(ValueError, match="this Unnormalized sum to 4, not 1"):
        nl.sample(KEY, Unnormalized(0.0), paper[1], 10)


@pytest.mark.parametrize("count", [1, 4, 5])
def test_defend_averages_over_arrays_stacked_in_the_constructor(count):
    w, c = -np.random.default_rng(0).uniform(1, 3, (2, count, 4))
    plan = nl.defend(FixedGamma(jnp.array(w), jnp.array(c)), REWARD, PENALTY, average=True)
    batch = nl.NestedLogit(w, c, [1.5, 2], NESTS)
    expected = nl.defend(batch, REWARD, PENALTY, average=True, certify=False)
    np.testing.assert_allclose(plan.value, expected.value, atol=1e-8)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (SqrtNested(np.ones(5), np.ones((5, 4))), (5,)),
        (SqrtNested(np.ones(4), np.ones((4, 4))), (4,)),
        (SqrtNested(1.0, np.ones((5, 4))), (5,)),
        (FixedGamma(np.ones(4), np.ones(4)), ()),
        (SQRT_NESTED, ()),
    ],
)
@pytest.mark.parametrize("coverage_size", [1, 4])
def test_leading_axis_is_a_batch_axis_only_if_it_cannot_index_targets(
    model, expected, coverage_size
):
    assert get_batch_shape(infer_leading_batch_axis(model, coverage_size)) == expected


def test_payoffs_of_the_wrong_length_do_not_turn_targets_into_a_batch():
    class PerTarget(nl.Attacker):
        slope: jax.Array

        def log_probs(self, coverage):
            return jax.nn.log_softmax(self.slope * coverage)

    class Shared(PerTarget):
        slope: float

    assert get_batch_shape(infer_leading_batch_axis(PerTarget(-np.ones(4)), 5)) == ()
    assert get_batch_shape(infer_leading_batch_axis(Shared(-np.ones(4)), 5)) == (4,)
