"""Index and print batched fits and models."""

import numpy as np
import pytest

import nljax as nl


def test_indexing_selects_runs_and_repr_shows_values(paper):
    model, coverage = paper
    counts = np.random.default_rng(0).multinomial(10**9, model.probs(coverage), (2, 3, 3))
    fit, single_fit = (nl.closed_form(n, coverage, model.nests) for n in (counts, counts[1, 2]))
    for element in (fit[1, 2], fit[-1][2], fit[:, 2][1]):
        np.testing.assert_allclose(element.model.w, single_fit.model.w, rtol=1e-9)
        np.testing.assert_allclose(element.stderr.w, single_fit.stderr.w, rtol=1e-7)
        np.testing.assert_allclose(element.log_likelihood, single_fit.log_likelihood)
    assert fit.model[0].batch == fit[fit.ok][:3].status.shape == (3,)
    for index in (2, (0, 0, 0)):
        with pytest.raises(IndexError):
            fit[index]
    with pytest.raises(IndexError):
        model[0]
    assert "gamma=[1.5, 2. ]" in repr(model)
    assert f"{single_fit.model.w[0]:.8f}"[:6] in repr(single_fit)
