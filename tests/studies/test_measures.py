"""A study's measures, and its comparison of fits with the truth."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

import nljax as nl
from nljax.studies.measures import RunData

WIDE_COVERAGE = np.array([[0.9, 0, 0.1, 0], [0, 0.5, 0, 0.5], [0, 0, 1, 0.1]])


class Logit(nl.Attacker):
    slope: float
    level: jax.Array

    def log_probs(self, coverage):
        return jax.nn.log_softmax(self.slope * coverage + self.level)


@pytest.fixture(scope="module")
def measured_study(paper):
    """A multinomial logit and a nested logit, each fitted with and without nests."""
    w, c, nests = paper[0].w, paper[0].c, paper[0].nests
    attackers = {gamma: nl.NestedLogit(w, c, gamma, nests) for gamma in (1, 1.3)}
    measures = {name: name for name in ("deviation", "divergence", "rejects_logit")}
    measures["mine"] = lambda fit, truth, _: {"c": fit.model.c - truth.c, "gamma": fit.model.gamma}
    options = {"estimators": ["closed_form", "logit"], "measures": measures, "keep": 4000}
    return attackers, nl.study(attackers, WIDE_COVERAGE, [30, 10**6], runs=4000, **options)


def test_measures_match_numpy_on_the_kept_runs(measured_study):
    attackers, result = measured_study
    truth, point = attackers[1.3].normalized(), result.sel(attacker="1.3", samples=30)
    assert (point.counts_runs.sum("target") == 30).all()
    nested = point.sel(estimator="closed_form")
    fit = jax.device_get(nl.closed_form(point.counts_runs.values, WIDE_COVERAGE, truth.nests))
    assert 0.1 < nested.failed == nested.divergence_missing == (fit.status != 0).mean() < 0.99
    np.testing.assert_allclose(nested.w_runs, fit.model.w, rtol=1e-6, atol=1e-9)
    np.testing.assert_allclose(nested.deviation_w, np.nanmean(fit.model.w - truth.w, 0), rtol=1e-6)
    np.testing.assert_allclose(nested.mine_c[:3], nested.deviation_c[:3], rtol=1e-9)
    true_probs, fitted_probs = (np.array(x.probs(WIDE_COVERAGE)) for x in (truth, fit.model))
    divergences = special.rel_entr(true_probs, fitted_probs).sum(-1).mean(-1)
    is_finite = np.isfinite(divergences)
    np.testing.assert_allclose(nested.divergence_runs[is_finite], divergences[is_finite], rtol=1e-6)
    assert point.mine_gamma.notnull().sum("mine_gamma_entry").values.tolist() == [2, 4]


def test_logit_estimator_is_consistent_for_a_logit_and_has_no_gamma_error(measured_study):
    logit = measured_study[1].sel(estimator="logit", samples=10**6)
    logit_error, nested_error = logit.mse.sel(parameter="w")
    assert logit_error < 1e-4 < 0.05 < nested_error
    assert logit.mse.sel(parameter="gamma").isnull().all()
    assert logit.gamma_runs.isnull().all()
    assert logit.rejects_logit.isnull().all()
    # Haghtalab et al.'s equations: log(D_t / D_n) = w_t·x_t − w_n·x_n + c_t, for each target t.
    first = logit.isel(attacker=0, kept=0)
    best = np.argmax(
        [
            abs(np.linalg.det(np.c_[x, WIDE_COVERAGE[:, -1], np.ones(3)]))
            for x in WIDE_COVERAGE.T[:-1]
        ]
    )
    odds = np.log(first.counts_runs[:, best] / first.counts_runs[:, -1]).values
    solved = np.linalg.solve(np.c_[WIDE_COVERAGE[:, best], -WIDE_COVERAGE[:, -1], np.ones(3)], odds)
    np.testing.assert_allclose(solved, [first.w_runs[best], first.w_runs[-1], first.c_runs[best]])


def test_logit_test_has_nominal_size_and_divergence_is_chi_squared(measured_study):
    nested = measured_study[1].sel(estimator="closed_form", samples=10**6)
    size, power = nested.rejects_logit.values
    assert abs(size - 0.05) < 0.012 < 0.99 < power
    # 2·attacks·divergence is χ² with a degree of freedom for each of the 9 parameters.
    quantiles = 2 * 3e6 * nested.divergence_quantile.isel(attacker=1)
    np.testing.assert_allclose(quantiles, stats.chi2(9).ppf(nested.level), rtol=0.06)


def test_logit_test_handles_runs_without_a_finite_logit_mle():
    model, coverage = nl.examples.random_instance([1, 2, 4], seed=1)
    options = {"estimators": ["gls"], "gamma_grid": [4], "measures": ["rejects_logit"]}
    result = nl.study(model, coverage, [30], runs=300, keep=12, **options)
    assert result.rejects_logit_missing.item() == result.failed.item() < 0.1

    def compute_deviance(params, counts):
        log_probs = special.log_softmax(params[:7] * np.array(coverage) + params[7:], 1)
        return (special.xlogy(counts, counts / 30) - counts * log_probs).sum()

    tables = result.counts_runs.values.reshape(12, 3, 7).astype(float)
    assert (tables.sum(1) == 0).any()
    expected = [optimize.minimize(compute_deviance, np.zeros(14), (x,)).fun for x in tables]
    actual = jax.jit(jax.vmap(lambda counts: RunData(model, coverage, counts).logit_deviance))(
        tables
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_estimates_plot_shows_the_kept_deviations(measured_study):
    boxes = nl.plot.estimates(measured_study[1].sel(attacker="1.3"))
    deviations = measured_study[1].deviation_gamma_runs.sel(
        attacker="1.3", estimator="closed_form", nest=1
    )
    np.testing.assert_allclose(boxes.axes[1].lines[0].get_ydata(), deviations.median("kept"))
    histograms = nl.plot.estimates(
        measured_study[1].sel(samples=10**6, attacker="1"), parameter="c"
    )
    assert len(histograms.axes) == 3
    assert 0.9 < histograms.axes[0].patches[0].get_data().values.sum() <= 1
    with pytest.raises(ValueError, match="measures=\\['covered'\\]"):
        nl.plot.intervals(measured_study[1])


def test_intervals_of_a_custom_attacker_have_nominal_coverage():
    truth = Logit(-2.0, jnp.array([0.5, 0, -0.5, 0]))
    options = {"estimators": "mle", "measures": ["covered", "deviation"], "keep": 1000}
    result = nl.study(
        truth, WIDE_COVERAGE, 500, runs=1000, nests=Logit(0.0, jnp.zeros(4)), **options
    ).squeeze()
    assert abs(result.covered_slope - 0.95) < 0.025
    np.testing.assert_allclose(result.deviation_slope, result.slope_runs.mean() + 2)
    np.testing.assert_allclose(result.rho, truth.probs(WIDE_COVERAGE).min())
    assert result.mse.isnull().all()


def fit_with_offset(counts, coverage, nests, gamma=None, *, estimate):
    """Intervals of ± 1.96 around an estimate that is off by 0 or 3."""
    offset, ones = 3.0 * (counts[:, :1, 0] % 2), jax.tree.map(jnp.ones_like, estimate)
    variances = jax.tree_util.Partial(
        lambda _: nl.estimators.fit.Parameters(ones.w, ones.c, ones.gamma)
    )
    return nl.Fit(
        estimate.w + offset, estimate.c + 7, estimate.gamma, estimate.nests, variances=variances
    )


def test_gamma_is_compared_only_between_the_same_nests_in_any_order(paper):
    model, estimators = paper[0], {}
    for name, nests, gamma in [
        ("swapped", [1, 1, 0, 0], [2, 2.5]),
        ("half", [0, 0, 1, 2], [1.5, 1, 1]),
        ("crossed", [0, 1, 0, 1], 2),
    ]:
        estimate = nl.NestedLogit(model.w, model.c, gamma, nests)
        estimators[name] = functools.partial(fit_with_offset, estimate=estimate)
    options = {"estimators": estimators, "measures": ["deviation", "covered"], "keep": 200}
    result = nl.study(*paper, [99, 999], runs=200, nests=[0, 1, 0, 1], **options)
    last = result.isel(samples=-1)
    np.testing.assert_array_equal(last.mse.sel(parameter="gamma"), [0.5, np.nan, np.nan])
    np.testing.assert_array_equal(last.deviation_gamma, [[1, 0], [0, np.nan], [np.nan, np.nan]])
    assert last.gamma_runs.dims == ("estimator", "kept", "fitted_nest")
    assert (last.failed == 0).all()
    assert (last.covered_w == (last.counts_runs[:, 0, 0] % 2 == 0).mean()).all()
    assert (last.covered_c[:, :3] == 1).all()
    line = nl.plot.intervals(result).axes[0].lines[1]
    np.testing.assert_allclose(line.get_ydata(), result.covered_w[0].mean("target"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": Logit(-2.0, jnp.zeros(4))}, "has no flat nests; give"),
        ({"model": Logit(-2.0, jnp.zeros((2, 1, 4)))}, "give a list or mapping"),
        ({"model": Logit(-2.0, jnp.zeros(4)), "gamma_grid": [2]}, "is for a NestedLogit"),
        ({"model": Logit(-2.0, jnp.zeros((3, 4)))}, "give a list or mapping"),
        (
            {"coverage": np.r_[WIDE_COVERAGE, WIDE_COVERAGE], "estimators": "logit"},
            "logit takes exactly 3",
        ),
        ({"model": []}, "no attacker"),
        (
            {"coverage": {"wide": WIDE_COVERAGE}, "share": {"wid": [1 / 3] * 3}},
            "did you mean 'wide'",
        ),
        ({"nests": [0, 0, 1]}, "each of 4 targets"),
        ({"nests": [0, 1, 0, 1], "known_gamma": True}, "cannot be known"),
        ({"measures": ["coverd"]}, "did you mean 'covered'"),
        ({"measures": {"mine": lambda fit: 0}}, r"must take \(fit, truth, coverage\)"),
        ({"measures": {"mse": lambda *_: 0}}, "needs the name 'mse'"),
        ({"measures": {"w": lambda *_: 0}, "keep": 1}, "needs the name 'w_runs'"),
        ({"keep": 1e12, "runs": 1e12}, "keep fewer runs"),
    ],
)
def test_invalid_attackers_designs_and_measures_are_rejected(paper, options, message):
    with pytest.raises(ValueError, match=message):
        nl.study(**{"model": paper[0], "coverage": paper[1], "samples": 100} | options)
