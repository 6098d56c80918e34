import functools

import jax
import numpy as np
import pytest
import xarray as xr

import nljax as nl

WIDE_COVERAGE = np.array([[0.9, 0, 0.1, 0], [0, 0.5, 0, 0.5], [0, 0, 1, 0.1]])


def test_attacker_and_design_dimensions_match_separate_studies(paper):
    model, coverage = paper
    study = functools.partial(nl.study, samples=[1000, 10**6], runs=100, known_gamma=[True, False])
    batch = nl.NestedLogit(np.outer([1, -0.5], model.w), model.c, model.gamma, model.nests)
    designs, share = {"paper": coverage, "wide": WIDE_COVERAGE}, [0.5, 0.3, 0.2]
    result = study(batch, designs, share={"wide": share}, gamma_grid={1: [2, 3]})
    single = study(batch[1], WIDE_COVERAGE, share=share, gamma_grid={1: [2, 3]})
    xr.testing.assert_allclose(result.sel(attacker=1, design="wide", drop=True), single, rtol=1e-12)
    named = study({"a": batch[0], "b": batch[1]}, coverage)
    expected = result.sel(design="paper", gamma_1=2, drop=True).assign_coords(attacker=["a", "b"])
    xr.testing.assert_equal(named.mse, expected.mse)

    legend = nl.plot.convergence(result.sel(attacker=0, gamma_1=2)).legends[0]
    assert [text.get_text() for text in legend.get_texts()[:2]] == ["paper, median", "wide, median"]
    with pytest.raises(ValueError, match=r"attacker and design; choose with result.sel"):
        nl.plot.convergence(result.sel(gamma_1=2))


def test_an_attacker_may_hold_a_key(paper):
    class AttackerWithKey(nl.Attacker):
        w: jax.Array
        key: jax.Array

        def log_probs(self, coverage):
            return jax.nn.log_softmax(self.w * coverage)

    model = AttackerWithKey(paper[0].w, jax.random.key(0))
    result = nl.study(model, paper[1], 1000, nests=[0, 0, 1, 1], runs=2)
    assert result.rho == pytest.approx(model.probs(paper[1]).min().item())
