import jax
import numpy as np
import pytest

import nljax as nl


@pytest.mark.parametrize("estimator", [nl.pooled, nl.mle, nl.gls, nl.closed_form])
def test_counts_beyond_the_limit_are_rejected(paper, estimator):
    model, coverage = paper
    for count in (1e300, 3e11):
        with pytest.raises(ValueError, match="the limit is 10¹²"):
            estimator(np.full((3, 4), count), coverage, model.nests)


def test_traced_counts_beyond_the_limit_are_bad_input(paper):
    model, coverage = paper
    get_status = jax.jit(lambda counts: nl.closed_form(counts, coverage, model.nests).status)
    assert get_status(np.full((3, 4), 1e300)) == nl.Status.BAD_INPUT
