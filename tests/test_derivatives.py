"""Reverse mode against forward mode and finite differences, on batches of random inputs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import nljax as nl
from nljax.dynamic import Game, Quantal, evaluate, play, solve

RUN_COUNT = 300
REWARD, PENALTY = np.array([4, 2, 5, 3, 1, 2.0]), np.array([-6, -3, -7, -2, -5, -4.0])
NESTS = [0, 0, 0, 1, 1, 1]


class SqrtAttacker(nl.Attacker):
    """Its log-probabilities have an infinite slope at coverage = 0."""

    w: jax.Array
    c: jax.Array

    def log_probs(self, coverage):
        return jax.nn.log_softmax(self.w * jnp.sqrt(coverage) + self.c)


class LinearAttacker(nl.Attacker):
    w: jax.Array
    c: jax.Array

    def log_probs(self, coverage):
        return jax.nn.log_softmax(self.w * coverage + self.c)


class Derivatives(NamedTuple):
    """Each field has one row per run and one column per output."""

    outputs: np.ndarray
    reverse: np.ndarray
    central_difference: np.ndarray


def check_derivatives(function, inputs, step, tolerance):
    """Compare directional derivatives of every output, for each run along the inputs' first axis.

    The direction is a random multiple of each input entry, so zeros stay zero.
    """
    rng = np.random.default_rng(1)
    directions = jax.tree.map(lambda x: x * rng.uniform(-1, 1, x.shape), inputs)

    @jax.jit
    @jax.vmap
    def compute_derivatives(primal, direction):
        outputs, apply_jvp = jax.linearize(function, primal)
        flat_direction = ravel_pytree(direction)[0]
        apply_vjp = jax.linear_transpose(apply_jvp, primal)
        reverse = jax.vmap(lambda row: ravel_pytree(apply_vjp(row))[0] @ flat_direction)
        return outputs, apply_jvp(direction), reverse(jnp.eye(len(outputs)))

    def differentiate_at(distance):
        primals = jax.tree.map(lambda x, dx: x + distance * dx, inputs, directions)
        return jax.device_get(compute_derivatives(primals, directions))

    outputs, forward, reverse = differentiate_at(0)
    assert np.isfinite(forward).all()
    assert np.median(np.abs(forward).max(1)) > 10 * tolerance
    np.testing.assert_allclose(reverse, forward, rtol=1e-7, atol=1e-7)
    # If an active set changes within the step, only one of the one-sided differences is valid.
    above, below = differentiate_at(step)[0], differentiate_at(-step)[0]
    differences = np.array([above - outputs, outputs - below, (above - below) / 2]) / step
    errors = np.abs(differences - forward).min(0) / (1 + np.abs(forward))
    np.testing.assert_array_less(errors, tolerance)
    return Derivatives(outputs, reverse, differences[2])


def draw_attackers(rng, run_count=RUN_COUNT):
    w, c = rng.uniform(-8, -1, (run_count, 6)), rng.normal(size=(run_count, 6))
    return w, c, rng.uniform(1, 3, (run_count, 2))


def test_probability_and_likelihood_derivatives():
    rng = np.random.default_rng(0)
    coverage = rng.uniform(size=(RUN_COUNT, 6)) * rng.integers(0, 2, (RUN_COUNT, 6))
    counts = rng.poisson(2, (RUN_COUNT, 6)).astype(float)

    def compute_outputs(inputs):
        w, c, gamma, coverage, counts = inputs
        model = nl.NestedLogit(w, c, gamma, NESTS)
        nested = nl.nested_log_probs(w * coverage + c, gamma=gamma, nests=NESTS)
        likelihood = nl.log_likelihood(model, counts[None], coverage[None])
        return jnp.hstack([model.probs(coverage), model.log_probs(coverage), nested, likelihood])

    check_derivatives(compute_outputs, (*draw_attackers(rng), coverage, counts), 1e-5, 1e-7)


def test_closed_form_derivatives(paper):
    model, coverage = paper
    rng = np.random.default_rng(0)
    counts = rng.multinomial(10**8, model.probs(coverage), (RUN_COUNT, 3)).astype(float)

    def estimate_parameters(inputs):
        return ravel_pytree(nl.closed_form(*inputs, model.nests).model)[0]

    check_derivatives(
        estimate_parameters, (counts, np.tile(coverage, (RUN_COUNT, 1, 1))), 1e-6, 1e-4
    )


@pytest.mark.parametrize("estimator", [nl.gls, nl.mle])
def test_estimator_derivatives_with_active_and_inactive_gamma_bound(estimator):
    instance, coverage = nl.examples.random_instance([3, 2], coverages=4, seed=2)
    rng = np.random.default_rng(0)

    def draw_counts(gamma, sample_count, run_count):
        probs = nl.NestedLogit(instance.w, instance.c, gamma, instance.nests).probs(coverage)
        return rng.multinomial(sample_count, probs, (run_count, 4)).astype(float)

    def estimate_parameters(inputs):
        fit = estimator(*inputs, instance.nests, gamma_bounds=(1, 2.9))
        return jnp.hstack([fit.model.w, fit.model.c, fit.model.gamma, fit.on_bound])

    # Run 0 has large residuals and a γ above the bound. The others' second γ equals the bound.
    counts = [draw_counts([1.5, 3], 10**5, 1), draw_counts([1.5, 2.9], 10**8, RUN_COUNT - 1)]
    inputs = np.concatenate(counts), np.tile(coverage, (RUN_COUNT, 1, 1))
    outputs, reverse, difference = check_derivatives(estimate_parameters, inputs, 1e-6, 1e-4)
    second_gamma, on_bound = outputs[:, -3], outputs[:, -2:]
    assert 0.2 < (second_gamma == 2.9).mean() < 0.8
    assert on_bound[0].tolist() == [0, 1]
    assert abs(reverse[0].sum()) > 1e-3
    np.testing.assert_allclose(reverse[0].sum(), difference[0].sum(), rtol=1e-3)


@pytest.mark.parametrize("case", ["nested", "groups", "sqrt"])
def test_plan_derivatives(case):
    rng = np.random.default_rng(0)
    lower = rng.uniform(0, 0.05, (RUN_COUNT, 6)) * rng.integers(0, 2, (RUN_COUNT, 6))
    limits = rng.uniform(0.4, 3, RUN_COUNT), lower, rng.uniform(0.3, 0.9, (RUN_COUNT, 6))
    group_upper = rng.uniform(0.3, 1.5, (RUN_COUNT, 2))

    def compute_plan(inputs):
        (w, c, gamma), reward, (budget, lower, upper), group_upper = inputs
        model = SqrtAttacker(w, c) if case == "sqrt" else nl.NestedLogit(w, c, gamma, NESTS)
        options = {"groups": NESTS, "group_upper": group_upper} if case == "groups" else {}
        plan = nl.defend(
            model, reward, PENALTY, budget, lower=lower, upper=upper, certify=False, **options
        )
        # At an interior optimum the cotangent of the sum is normal to the budget constraint.
        return jnp.hstack([plan.coverage, plan.coverage.sum(), plan.value])

    inputs = draw_attackers(rng), np.tile(REWARD, (RUN_COUNT, 1)), limits, group_upper
    outputs, reverse, difference = check_derivatives(compute_plan, inputs, 1e-3, 3e-3)
    # The central difference is second-order accurate unless an active set changes within the step.
    weights = np.array([0, 1, 2, 3, 4, 5, 0, 1])
    assert np.isclose(reverse @ weights, difference @ weights, rtol=1e-3, atol=0).mean() > 0.9
    coverage = outputs[:, :6]
    assert (coverage == 0).any(1).mean() > 0.1
    assert (coverage == limits[2]).any(1).mean() > 0.1


def compute_plan_value(w, c):
    model = nl.NestedLogit(w, c, jnp.array([1.5, 2.5]), NESTS)
    return nl.defend(model, REWARD, PENALTY, 2.0, certify=False).value


def test_plan_value_has_equal_reverse_and_forward_gradients_and_a_second_derivative():
    w, c, _ = draw_attackers(np.random.default_rng(0), 500)

    @jax.jit
    @jax.vmap
    def compute_derivatives(w, c):
        # One jvp of value_and_grad gives all three, so the solver is compiled once.
        value_and_grad = jax.value_and_grad(lambda w: compute_plan_value(w, c))
        (_, gradient), (forward, hessian_product) = jax.jvp(value_and_grad, [w], [jnp.ones(6)])
        return forward, gradient.sum(), hessian_product.sum()

    forward, reverse, second = jax.device_get(compute_derivatives(w, c))
    np.testing.assert_allclose(reverse, forward, atol=1e-9, equal_nan=False)
    above, below = (np.asarray(compute_derivatives(w + step, c)[0]) for step in (1e-3, -1e-3))
    difference = (above - below) / 2e-3
    assert np.quantile(np.abs(second - difference), 0.95) < 1e-3 < np.median(np.abs(second))


def test_plan_derivatives_are_one_sided_on_degenerate_limits():
    @jax.jit
    def compute_derivatives(limits, direction):
        def compute_plan(limits):
            model = LinearAttacker(jnp.array([-5.0, -4, -6, -3]), jnp.array([1.8, 0.9, 2.1, -3]))
            bounds = {"lower": limits[1], "upper": limits[2:]}
            plan = nl.defend(model, REWARD[:4], PENALTY[:4], limits[0], **bounds)
            return jnp.append(plan.coverage, plan.value)

        return jax.jvp(compute_plan, [limits], [direction])

    for limits, index in [
        ([0, 0, 1, 1, 1, 1], 0),  # budget = 0, so no target is free.
        ([1, 0, 1, 1, 1, 1], 1),  # lower = 0 is active.
        ([1, 0, 0, 1, 1, 1], 2),  # lower = upper = 0 for the first target.
    ]:
        limits, direction = np.array(limits, float), np.eye(6)[index]
        outputs, derivative = jax.device_get(compute_derivatives(limits, direction))
        above, _ = jax.device_get(compute_derivatives(limits + 1e-4 * direction, direction))
        difference = (above - outputs) / 1e-4
        assert abs(derivative[-1]) > 0.1
        np.testing.assert_allclose(derivative, difference, rtol=3e-3, atol=3e-3)


def draw_games(rng, action_count):
    shape = action_count, action_count
    rewards = [rng.uniform(size=(RUN_COUNT, states, *shape)) for states in (1, 2)]
    transition_logits = rng.normal(size=(RUN_COUNT, 1, *shape, 2))
    features, theta = rng.uniform(size=(RUN_COUNT, *shape, 3)), rng.normal(size=(RUN_COUNT, 3))
    return (rewards, transition_logits, features), theta


def build_game(rewards, transition_logits, features):
    return Game(rewards, [jax.nn.softmax(transition_logits)], features)


@pytest.mark.parametrize("action_count", [3, 5], ids=["vertex_enumeration", "simplex"])
def test_solve_derivatives(action_count):
    def compute_solution(inputs):
        solution = solve(build_game(*inputs[0]), inputs[1])
        return jnp.hstack([solution.value, solution.policy[0][0]])

    inputs = draw_games(np.random.default_rng(0), action_count)
    outputs = check_derivatives(compute_solution, inputs, 1e-7, 1e-5).outputs
    assert (outputs[:, 1:].max(1) < 1).mean() > 0.2  # These policies depend on θ.


def test_solve_derivatives_in_theta_and_reward_match_the_closed_form():
    def compute_value(theta, bonus):
        reward = jnp.array([[[2, 4 + bonus], [1, 3]]])
        features = [[[1, 0], [0, 0]], [[0, 0], [0, 1]]]
        return solve(Game([reward], [], features), jnp.array([1, theta])).value

    # The value is 3 + (1 + bonus)·θ/(1 + θ).
    gradient = jax.grad(compute_value, (0, 1))
    first, second = jax.jit(lambda *primals: jax.jvp(gradient, primals, (1.0, 0.0)))(3.0, 0.0)
    assert np.array(first) == pytest.approx([1 / 16, 3 / 4])
    assert np.array(second) == pytest.approx([-2 / 64, 1 / 16])


def test_evaluate_derivatives():
    rng = np.random.default_rng(0)

    def compute_values(inputs):
        (arrays, theta), rationality, policy_logits = inputs
        game, policy = build_game(*arrays), [jax.nn.softmax(x) for x in policy_logits]
        followers = theta, Quantal(theta, rationality)
        return jnp.array([evaluate(game, follower, policy).value for follower in followers])

    policy_logits = [rng.normal(size=(RUN_COUNT, states, 3)) for states in (1, 2)]
    inputs = draw_games(rng, 3), rng.uniform(0, 20, RUN_COUNT), policy_logits
    check_derivatives(compute_values, inputs, 1e-6, 1e-7)


def test_play_rejects_differentiation():
    def compute_regret(theta):
        game, _ = nl.dynamic.random_game(jax.random.key(0), (1,), 2, 2, 2)
        return play(jax.random.key(0), game, theta, nl.dynamic.Random(), 5).regret.sum()

    with pytest.raises(ValueError, match="play has no derivative"):
        jax.jit(jax.grad(compute_regret))(np.array([0.6, 0.8]))
