"""Pooled fits of tables, and their findings."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import nljax as nl
from benchmarks.common import build_table
from tests.references import pooled_reference as reference
from tests.tables.samples import ATTACKS, EXTERNAL_DATA, sample_scarce_case


def test_findings_flag_constant_coverage():
    varied, steady = (
        nl.fit(sample_scarce_case(0, steady=is_steady)[1]) for is_steady in (False, True)
    )
    assert varied.findings[0].startswith("Coverage deters")
    assert "vary each target's coverage" not in " ".join(varied.findings)
    assert "vary each target's coverage" in " ".join(steady.findings)
    assert varied.logit_test is None


def test_dispersion_offsets_multiplied_counts():
    log = sample_scarce_case(0, 3000)[1]
    poisson = nl.fit(log)
    assert poisson.dispersion < 1.15
    overdispersed = nl.fit(log.assign(attacks=3 * log.attacks))
    assert 2.6 < overdispersed.dispersion < 3.4
    assert "vary more than chance" in overdispersed.summary()
    ratio = overdispersed.mean_slope.stderr / poisson.mean_slope.stderr
    assert_allclose(ratio, 1, atol=0.1)


def test_pooled_fit_matches_mle_with_many_attacks():
    log = pd.read_csv(ATTACKS)
    log["lit"] = np.random.default_rng(0).normal(size=len(log))
    log["attacks"] = np.random.default_rng(1).poisson(
        3000 * nl.fit(log, method="mle").predict(log).probability * np.exp(0.02 * log.lit)
    )
    options = {"shared": ["lit"], "per_target": ["coverage"], "cluster": "period"}
    options["drift"] = False  # Maximum likelihood has no drift, which widens the constants' errors.
    pooled, mle = (nl.fit(log, method=method, **options) for method in ("pooled", "mle"))
    actual, expected = (pd.concat([fit.coefficients, fit.gamma[:2]]) for fit in (pooled, mle))
    assert (abs(actual.estimate - expected.estimate) < 0.5 * expected.stderr).all()
    for kind, tolerance in {"stderr": 0.2, "robust_stderr": 0.1, "clustered_stderr": 0.15}.items():
        assert_allclose(actual[kind], expected[kind], rtol=tolerance)


def test_robust_stderr_matches_posterior_std_with_many_targets():
    """A synthetic log of the police logs' size, whose counts follow the model."""
    truth, coverage, counts, _ = reference.sample_scarce_log(
        np.random.default_rng(0), 20_000, 700, 7, periods=4
    )
    fit = nl.fit(build_table(counts, coverage, truth["nests"]))
    ratio = fit.coefficients.robust_stderr / fit.coefficients.stderr
    assert 0.9 < ratio.median() < 1.1
    assert abs(fit.mean_slope.estimate - truth["w"].mean()) < 3 * fit.mean_slope.stderr
    assert len(fit.summary().splitlines()) < 50


def test_supported_options_are_pooled_and_others_select_mle():
    log = ATTACKS
    fit = nl.fit(log, shared=["coverage"], constants=False, gamma={"air": 0.8})
    assert (fit.method, fit.coefficients.index.tolist()) == ("pooled", ["coverage"])
    assert fit.model.gamma[0] == 0.8
    assert len(set(fit.model.w.tolist())) == 1
    assert not fit.draws.utility[-1].any()
    assert "does not allow other bounds on γ" in nl.fit(log, gamma_bounds=(1, 50)).summary()
    with pytest.raises(ValueError, match="does not allow constants at some targets only"):
        nl.fit(log, constants=["cargo"], method="pooled")


@pytest.mark.skipif(
    not (EXTERNAL_DATA / "bogota.csv").exists(),
    reason="the police logs are not distributed with nljax",
)
def test_real_police_logs():
    buenos_aires = nl.fit(EXTERNAL_DATA / "buenos_aires.csv", gamma=1, drift=False).mean_slope
    # A multinomial logit with a constant for each block gives -1.185.
    assert abs(buenos_aires.estimate + 1.185) < buenos_aires.stderr < 0.6
    bogota = nl.fit(EXTERNAL_DATA / "bogota.csv", full_coverage=711)
    assert bogota.mean_slope.estimate > 2 * bogota.mean_slope.stderr
    assert bogota.dispersion == pytest.approx(2.4, abs=0.2)
    payoffs = pd.DataFrame({"target": bogota.targets, "reward": 0, "penalty": -1})
    with pytest.raises(ValueError, match="Fit again with detection"):
        bogota.defend(payoffs, 100)
    assert "coverage attracts attacks" in bogota.findings[0]
