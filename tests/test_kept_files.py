"""A file of each stored format opens. The files in tests/kept are never rewritten."""

import functools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr

import nljax as nl
from nljax.studies.identity import REVISIONS

KEPT = Path(__file__).with_name("kept")


def test_fit_of_format_1_loads():
    fit = nl.load(KEPT / "fit_1.json")
    np.testing.assert_allclose(fit.model.gamma, [2.6401, 2.0373, 1], rtol=1e-4)
    assert "log-likelihood -7198.871" in fit.summary()


def test_fit_of_format_1_gives_a_plan():
    advice = nl.load(KEPT / "fit_1.json").defend(KEPT.parents[1] / "examples" / "payoffs.csv", 2)
    assert advice.value["mean"].isna().tolist() == [False, True, False]
    assert advice.gain["mean"]["uniform"] > 0


def test_fit_of_format_2_holds_its_draws():
    fit = nl.load(KEPT / "fit_2.json")
    old, new = json.loads((KEPT / "fit_2.json").read_text()), json.loads(fit.to_json())
    assert {key for key in old if old[key] != new[key]} == {"format_version", "columns", "options"}
    assert old["columns"].items() < new["columns"].items()
    assert new["options"] == old["options"] | {"drift": False}
    np.testing.assert_allclose(np.diag(fit.covariance)[:6] ** 0.5, fit.coefficients.stderr[:6])
    draws = fit.plausible({})
    np.testing.assert_allclose(draws.w.std(0), fit.coefficients.stderr[:6], rtol=0.15)
    np.testing.assert_allclose(np.median(draws.gamma, 0), fit.model.gamma, rtol=0.01)


def test_fit_of_format_3_holds_its_tree_levels_and_covariance():
    fit = nl.load(KEPT / "fit_3.json")
    old, new = json.loads((KEPT / "fit_3.json").read_text()), json.loads(fit.to_json())
    assert {key for key in old if old[key] != new[key]} == {"format_version", "options"}
    assert new["options"] == old["options"] | {"drift": False}
    assert (fit.parents, fit.features[-2:]) == ({"terminals": "air"}, ["light=lit", "size"])
    errors = np.diag(fit.covariances["robust_stderr"])[:8] ** 0.5
    np.testing.assert_allclose(errors, fit.coefficients.robust_stderr)


@pytest.mark.parametrize("name", ["fit_2.json", "fit_pooled_3.json"])
@pytest.mark.parametrize("is_saved_again", [False, True])
def test_older_pooled_fit_reproduces_its_advice(name, is_saved_again, tmp_path):
    """The expected numbers are those of version 0.2.0."""
    fit = nl.load(KEPT / name)
    if is_saved_again:
        fit.save(tmp_path / name)
        fit = nl.load(tmp_path / name)
    advice = fit.defend(KEPT.parents[1] / "examples" / "payoffs.csv", 2)
    expected = [0.00362, 0.49207, 0.28494, 0.36002, 0.46146, 0.39788]
    np.testing.assert_allclose(advice.coverage, expected, atol=1e-5)
    np.testing.assert_allclose(advice.value.loc["plan"], [-2.61392, -2.63784, -2.59183], atol=1e-5)


def test_fit_of_format_4_holds_its_drift_detection_and_prevention():
    fit = nl.load(KEPT / "fit_4.json")
    assert fit.to_json() == (KEPT / "fit_4.json").read_text()
    assert (fit.detection, fit.horizon) == (0.9, 2)
    assert fit.draws.prevention.mean() == pytest.approx(fit.prevention.estimate, abs=0.01)


def test_study_and_checkpoint_of_format_1_load_and_resume(paper, tmp_path, small_blocks):
    run_study = functools.partial(nl.study, *paper, [30, 10**8], known_gamma=[True, False])
    expected = xr.load_dataset(KEPT / "study_1.nc")
    checkpoint = shutil.copy(KEPT / "study_1.checkpoint", tmp_path)
    assert expected.format_version == 1
    assert len(nl.plot.convergence(expected).axes) == 3
    xr.testing.assert_allclose(run_study(runs=1700, checkpoint=checkpoint), expected)
    resumed = run_study(runs=3000, checkpoint=checkpoint).sel(samples=10**8)
    xr.testing.assert_allclose(resumed, run_study(runs=3000).sel(samples=10**8))


def test_checkpoint_of_format_1_with_an_older_revision_is_read_only(paper, tmp_path):
    checkpoint = Path(shutil.copy(KEPT / "study_gls_1.checkpoint", tmp_path))
    run_study = functools.partial(
        nl.study, *paper, 10**6, estimators=["gls"], checkpoint=checkpoint
    )
    with pytest.warns(UserWarning, match=r"from nljax 0\.1\.0, whose gls gave other answers"):
        xr.testing.assert_allclose(run_study(runs=1000), xr.load_dataset(KEPT / "study_gls_1.nc"))
    with pytest.raises(ValueError, match="no runs can be added; ask for the 1,000 that it holds"):
        run_study(runs=2000)
    assert checkpoint.read_bytes() == (KEPT / "study_gls_1.checkpoint").read_bytes()


def test_checkpoint_of_format_2_resumes_until_a_revision_changes(paper, tmp_path, monkeypatch):
    checkpoint = shutil.copy(KEPT / "study_2.checkpoint", tmp_path)
    fresh = nl.study(*paper, 10**8, runs=1000)
    xr.testing.assert_allclose(nl.study(*paper, 10**8, runs=1000, checkpoint=checkpoint), fresh)
    monkeypatch.setitem(REVISIONS, "sample", REVISIONS["sample"] + 1)
    with pytest.raises(ValueError, match=r"from nljax 0\.2\.0, whose sample gave other answers"):
        nl.study(*paper, 10**8, runs=2000, checkpoint=checkpoint)


def test_tournament_of_format_1_loads_and_plots():
    expected = xr.load_dataset(KEPT / "tournament_1.nc")
    assert expected.format_version == 1
    (curve,) = nl.plot.regret(expected).axes[0].lines
    np.testing.assert_allclose(curve.get_ydata()[-1], expected.regret[..., -1].mean() / (5 * 20))


def compute_power(key, power, run):
    return {"raised": (1.0 * run) ** power, "parity": run % 2 == np.arange(2)}


@pytest.mark.filterwarnings("ignore:.*your function may have given other answers")
def test_simulation_of_format_1_and_checkpoint_of_format_3_load(tmp_path, monkeypatch):
    """Emulates a later release, whose trace of the trial may differ."""
    monkeypatch.setattr(
        "nljax.montecarlo.provenance.get_versions", lambda: {"nljax": "9", "jax": "9"}
    )
    expected, checkpoint = xr.load_dataset(KEPT / "simulate_1.nc"), tmp_path / "copy"
    shutil.copy(KEPT / "simulate_3.checkpoint", checkpoint)
    assert (expected.format_version, expected.raised_runs.sum()) == (1, 45 + 285)
    grid = {"power": [1.0, 2.0]}
    result = nl.simulate(compute_power, grid, runs=100, keep=10, checkpoint=checkpoint)
    xr.testing.assert_allclose(result, expected)
    assert checkpoint.read_bytes() == (KEPT / "simulate_3.checkpoint").read_bytes()


def test_checkpoint_of_format_1_with_payoffs_loads(paper, tmp_path):
    checkpoint = shutil.copy(KEPT / "study_regret_1.checkpoint", tmp_path)
    payoffs = {"reward": [4, 2, 5, 3], "penalty": [-6, -3, -7, -2]}
    with pytest.warns(UserWarning, match="whose defend gave other answers"):
        result = nl.study(*paper, 10**6, runs=200, **payoffs, checkpoint=checkpoint)
    expected = xr.load_dataset(KEPT / "study_regret_1.nc")
    xr.testing.assert_allclose(result[list(expected)], expected)


def count_entries(key, size, scale, run):
    return {"count": np.ones(size).sum() * scale + run}


@pytest.mark.filterwarnings("ignore:.*your function may have given other answers")
@pytest.mark.parametrize("version", [3, 4])
def test_checkpoint_with_a_static_factor_and_blob_parts_loads(version, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "nljax.montecarlo.provenance.get_versions", lambda: {"nljax": "9", "jax": "9"}
    )
    monkeypatch.setattr("nljax.montecarlo.workers.run_task", None)
    checkpoint = shutil.copy(KEPT / f"simulate_static_{version}.checkpoint", tmp_path)
    grid = {"size": [1, 2], "scale": [1, 3]}
    result = nl.simulate(count_entries, grid, runs=11, keep=11, checkpoint=checkpoint)
    expected = np.outer(*grid.values())[..., None] + np.arange(11)
    np.testing.assert_array_equal(result.count_runs, expected)
