import jax
import numpy as np

import nljax as nl


def test_the_guarantees_hold_in_simulation():
    """The coverages are far apart, so that the required sample size can be simulated."""
    model = nl.NestedLogit([-1, -0.2, 0.3, -1], [0, 0, 0, 0], [1, 1.2], [0, 0, 1, 1])
    coverage = [[0, 0, 0, 0], [1, 0, 1, 0], [0, 1, 0, 1]]
    key, extreme_coverages = jax.random.key(0), np.array([np.zeros(4), np.ones(4)])
    samples = nl.theory.theorem_one_samples(model, coverage, error=0.1, delta=0.05)
    rho = np.asarray(model.probs(coverage)).min()
    np.testing.assert_allclose(samples, 4 * np.log(36 / 0.05) / rho * 5120**2)
    counts = nl.sample(key, model, coverage, round(samples), runs=1000)
    known = nl.closed_form(counts, coverage, model.nests, gamma=model.gamma).model
    assert (
        abs(np.subtract(known.utility(extreme_coverages), model.utility(extreme_coverages))).max()
        < 0.1
    )
    bound = nl.theory.gamma_error_bound(model, coverage, round(samples))
    learned = nl.closed_form(counts, coverage, model.nests).model
    assert abs(1 / np.asarray(learned.gamma) - 1 / np.asarray(model.gamma)).max() < bound < 10
    bounds = [nl.theory.gamma_error_bound(model, coverage, m) for m in (10, 1e20, 1e22)]
    assert bounds[0] == np.inf
    np.testing.assert_allclose(bounds[1] / bounds[2], 10, rtol=1e-3)
