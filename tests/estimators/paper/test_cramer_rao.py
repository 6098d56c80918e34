import jax
import numpy as np
import pytest

import nljax as nl


def test_cramer_rao_rejects_collinear_coverages_and_is_infinite_for_zero_slopes(paper):
    model, coverage = paper
    known = jax.device_get(nl.cramer_rao(model, coverage, known_gamma=True))
    np.testing.assert_allclose([known.w.mean(), known.c.mean()], [774.1, 47.95], rtol=1e-4)
    zero_slopes = nl.NestedLogit(np.zeros(4), model.c, model.gamma, model.nests)
    assert np.isinf(nl.cramer_rao(zero_slopes, coverage).gamma).all()
    with pytest.raises(ValueError, match="gamma of nest 1"):
        nl.cramer_rao(model, np.asarray(coverage)[:, [0, 1, 2, 2]])
