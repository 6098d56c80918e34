"""The cross-nested logit that `notebooks/attackers.ipynb` defines as a custom attacker."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.flatten_util import ravel_pytree
from scipy import optimize, special

import nljax as nl

ROOT = Path(__file__).parents[2]
SWISSMETRO = ROOT.parent / "shared" / "data" / "swissmetro.csv"


@pytest.fixture(scope="module")
def notebook_namespace():
    """The cells that define `CrossNested` and `fit_survey`, executed."""
    cells = json.loads((ROOT / "notebooks" / "attackers.ipynb").read_text("utf-8"))["cells"]
    namespace = {"Path": Path, "jax": jax, "jnp": jnp, "nl": nl, "np": np, "pd": pd}
    for source in ("".join(cell["source"]) for cell in cells):
        if source.startswith(("class CrossNested", "def fit_survey")):
            exec(source, namespace)
    return namespace


@pytest.mark.skipif(not SWISSMETRO.exists(), reason="Swissmetro is other people's data")
def test_fit_matches_reference_estimates_on_swissmetro(notebook_namespace):
    fit = notebook_namespace["fit_survey"](SWISSMETRO)
    np.testing.assert_allclose(fit.log_likelihood, -5214.049, atol=1e-3)
    np.testing.assert_allclose(np.exp(fit.model.log_gamma), [2.515, 4.114], atol=1e-3)
    np.testing.assert_allclose(special.expit(fit.model.logit_share), 0.495, atol=1e-3)


def test_fit_matches_scipy_on_synthetic_choices(notebook_namespace, tmp_path):
    rng, case_count = np.random.default_rng(0), 1500
    features, available = (
        2 * rng.random((case_count, 3, 2)),
        rng.random((case_count, 3)) < [1, 0.8, 1],
    )

    def compute_probs(theta):
        """From the generating function G = Σ_nests (Σ (α·exp u)^γ)^(1/γ)."""
        gamma, share = np.exp(theta[4:6]), special.expit(theta[6])
        alpha = np.array([[share, 1 - share], [1, 0], [0, 1]])
        y = available * np.exp(features @ theta[:2] + np.r_[theta[2:4], 0])
        terms = (alpha * y[..., None]) ** gamma
        sums = terms.sum(1, keepdims=True)
        return (terms * sums ** (1 / gamma - 1)).sum(2) / (sums ** (1 / gamma)).sum(2)

    truth = np.array([-1, -0.8, 0.1, -0.2, 0.9, 1.4, 0])
    chosen = rng.multinomial(1, compute_probs(truth))
    case, mode = np.nonzero(available)
    survey = pd.DataFrame(features[available], columns=["time", "cost"]).assign(
        case=case, alternative=np.take(["train", "car", "swissmetro"], mode)
    )
    survey.assign(chosen=chosen[available]).to_csv(tmp_path / "survey.csv")
    expected = optimize.minimize(
        lambda theta: -special.xlogy(chosen, compute_probs(theta)).sum(), truth
    )
    fit = notebook_namespace["fit_survey"](tmp_path / "survey.csv")
    np.testing.assert_allclose(fit.log_likelihood, -expected.fun, atol=1e-5)
    np.testing.assert_allclose(ravel_pytree(fit.model)[0], expected.x, atol=1e-3)
