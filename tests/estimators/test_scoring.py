import jax.numpy as jnp
import numpy as np

import nljax as nl


def test_step_size_is_kept_when_the_loss_changes_only_by_rounding():
    scoring, params = nl.fisher_scoring(), np.zeros(2)
    state = scoring.init(params)
    for value in jnp.array([1.0, 1 + 2e-16, 1 + 4e-16]):
        _, state = scoring.update(params, state, params, value=value, scoring_step=params)
    assert state.step_size == 1
