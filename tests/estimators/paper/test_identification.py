import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nljax as nl
from nljax.estimators.paper.identification import require_identified
from tests.references import numpy_reference as reference


def replace_entries(coverage, index, values):
    coverage = coverage.copy()
    coverage[index] = values
    return coverage


@pytest.mark.parametrize("estimator", [nl.closed_form, nl.gls, nl.mle])
def test_invalid_arguments_are_rejected(paper, estimator):
    model, coverage = jax.device_get(paper)
    counts, nests = np.ones((3, 4)), model.nests
    for arguments, message in [
        ((counts[:, :3], coverage, nests), "counts must end in the coverage's shape"),
        ((np.ones((0, 3, 4)), coverage, nests), "no runs"),
        ((-counts, coverage, nests), r"0 or more, but counts\[0, 0\] is -1"),
        ((counts * np.nan, coverage, nests), "counts must be finite"),
        ((counts, coverage[0], nests), "one row per coverage"),
        ((counts, coverage * 3, nests), "between 0 and 1"),
        ((counts[:2], coverage[:2], nests), "3 coverages|at least three"),
        (
            (counts, replace_entries(coverage, np.s_[:, 2], 0.3), nests),
            "Target 2 has the same coverage",
        ),
        (
            (counts, replace_entries(coverage, np.s_[:, 3], coverage[:, 2]), list("aabb")),
            "nest 'b'",
        ),
        (
            (counts, replace_entries(coverage, 2, (coverage[0] + coverage[1]) / 2), nests),
            "cannot identify",
        ),
        ((counts, coverage, [0, 0, 0, 0]), "single nest"),
    ]:
        with pytest.raises(ValueError, match=message):
            estimator(*arguments)


@given(st.integers(0, 10**6))
def test_coverages_are_rejected_exactly_when_the_information_is_singular(seed):
    rng = np.random.default_rng(seed)
    for _ in range(20):
        nests = np.repeat(np.arange(3), rng.integers(1, 4, 3))[: rng.integers(4, 9)]
        target_count, nest_count, learn_gamma = len(nests), nests.max() + 1, bool(rng.integers(2))
        # Few distinct columns, so that targets are often collinear.
        columns = rng.permuted(np.linspace([0.1] * 3, [0.9] * 3, rng.integers(3, 5)), axis=0)
        coverage = (columns + 0.09 * rng.random(columns.shape))[
            :, rng.choice(3, target_count, p=[0.7, 0.2, 0.1])
        ]
        w, c, gamma = (
            3 * rng.normal(size=target_count),
            rng.normal(size=target_count),
            rng.uniform(1, 2, nest_count),
        )
        rows = zip(
            reference.compute_probs(coverage, w / 2, c / 2, gamma, nests), coverage, strict=True
        )
        information = sum(reference._build_normal_equations(*row, gamma, nests)[0] for row in rows)
        free = np.r_[
            : 2 * target_count - 1,
            2 * target_count + np.flatnonzero((np.bincount(nests) > 1) & learn_gamma),
        ]
        min_eigenvalue = np.linalg.eigvalsh(information[np.ix_(free, free)])[0]
        if min_eigenvalue > 1e-12:
            require_identified(coverage, nl.Nests.of(nests), learn_gamma)
        elif min_eigenvalue < 1e-16:
            with pytest.raises(ValueError, match="cannot identify"):
                require_identified(coverage, nl.Nests.of(nests), learn_gamma)
