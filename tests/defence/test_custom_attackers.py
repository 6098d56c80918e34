import equinox as eqx
import jax
import numpy as np
import pytest

import nljax as nl

REWARD, PENALTY = np.array([4, 2, 5, 3]), np.array([-6, -3, -7, -2])


class LinearAttacker(nl.Attacker):
    w: jax.Array
    c: jax.Array

    def log_probs(self, coverage):
        return jax.nn.log_softmax(self.w * coverage + self.c)


W, C = np.array([-5.0, -4, -6, -3]), np.array([1.8, 0.9, 2.1, 0.6])


def test_average_does_not_treat_a_custom_attackers_targets_as_a_batch():
    model = LinearAttacker(W, C)
    plan = jax.device_get(nl.defend(model, REWARD, PENALTY, average=True))
    payoff = plan.coverage * REWARD + (1 - plan.coverage) * PENALTY
    assert plan.value == pytest.approx(np.asarray(model.probs(plan.coverage)) @ payoff)


@pytest.mark.parametrize("average", [False, True])
def test_a_custom_batch_as_long_as_the_targets_matches_nested_logit(average):
    slopes = W * np.array([[0.5], [1], [1.5], [2]])
    shared_c = LinearAttacker(W, C)
    models = eqx.tree_at(lambda model: model.w, shared_c, slopes)
    plan = nl.defend(models, REWARD, PENALTY, average=average)
    reference = nl.NestedLogit(slopes, C, 1.0, [0, 0, 1, 1])
    expected = nl.defend(reference, REWARD, PENALTY, average=average, certify=False)
    np.testing.assert_allclose(plan.value, expected.value, atol=1e-9, strict=True)
