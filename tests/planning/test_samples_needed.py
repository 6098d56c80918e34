import jax
import numpy as np
import pytest

import nljax as nl


def compute_max_utility_error(estimate, model):
    """Each run's maximum over targets and coverages; u is linear, so it is at coverage 0 or 1."""
    estimate, model = jax.device_get((estimate, model))
    c_error = estimate.c - model.c
    return np.maximum(abs(c_error), abs(c_error + estimate.w - model.w)).max(-1)


@pytest.mark.parametrize("parameter", ["utility", "gamma"])
def test_samples_needed_brackets_an_independent_simulation(paper, parameter):
    model, coverage = paper[0].normalized(), paper[1]
    needed = nl.samples_needed(model, coverage, 0.2, 0.9, parameter=parameter)

    def compute_success_rate(samples):
        probs = model.probs(coverage)
        counts = np.random.default_rng(0).multinomial(int(samples), probs, (4000, 3))
        estimate = jax.device_get(nl.gls(counts, coverage, model.nests).model)
        errors = {
            "utility": compute_max_utility_error(estimate, model),
            "gamma": abs(estimate.gamma - np.asarray(model.gamma)).max(1),
        }
        return np.mean(errors[parameter] <= 0.2)

    assert compute_success_rate(needed / 1.2) < 0.9 < compute_success_rate(needed * 1.2)


def test_samples_needed_takes_the_estimator(paper):
    needed = nl.samples_needed(*paper, 0.1, 0.9, estimator="closed_form", known_gamma=True)
    counts = np.random.default_rng(0).multinomial(needed, paper[0].probs(paper[1]), (4000, 3))
    estimate = nl.closed_form(counts, paper[1], paper[0].nests, gamma=paper[0].gamma).model
    max_error = compute_max_utility_error(estimate, paper[0].normalized())
    assert np.mean(max_error <= 0.1) == pytest.approx(0.9, abs=0.02)
    with pytest.raises(ValueError, match="error of logit stops falling"):
        nl.samples_needed(*paper, estimator="logit")
