import enum
import functools

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr

import nljax as nl
from nljax import progress
from nljax.montecarlo import block, lanes
from nljax.montecarlo.trial import get_data
from nljax.studies.experiment import Experiment
from tests.references import numpy_reference as reference

KNOWN_AND_LEARNED = [True, False]


def test_errors_at_a_billion_attacks_match_the_known_limits(paper):
    result = nl.study(*paper, 10**9, runs=400_000, known_gamma=KNOWN_AND_LEARNED).squeeze()
    learned, known = (1e9 * result.sel(known_gamma=flag) for flag in (False, True))
    # Beyond Monte Carlo error, 0.5% is left for the terms of order 1/samples.
    bound = np.array([698_587, 710_228, 1_605_960])
    assert (abs(learned.mse - bound) < 4 * learned.mse_stderr + 0.005 * bound).all()
    np.testing.assert_allclose(known.mse, [6200, 300, np.nan], rtol=0.02)


def test_the_error_first_falls_with_gamma_and_then_rises_as_rho_vanishes(paper):
    grid = [1, 2, 4, 8, 16]
    result = nl.study(*paper, 10**12, runs=50_000, known_gamma=KNOWN_AND_LEARNED, gamma_grid=grid)
    error = result.mse.sel(parameter="w", known_gamma=True).squeeze()
    np.testing.assert_allclose(1e12 * error, [18_900, 5_700, 2_900, 6_100, 475_000], rtol=0.04)
    x, w, c = map(np.array, (paper[1], paper[0].w, paper[0].c))
    expected = [
        reference.compute_probs(x, w, c, np.full(2, g), np.array([0, 0, 1, 1])).min() for g in grid
    ]
    np.testing.assert_allclose(result.rho, expected)


def test_every_statistic_matches_numpy_on_the_same_counts(uneven):
    model, coverage = jax.device_get(uneven)
    recorded, runs = [], 3000

    def record_counts(counts, coverage, nests):
        jax.debug.callback(lambda n: recorded.append(np.array(n)), counts)
        fit = nl.closed_form(counts, coverage, nests)
        w, c, gamma = fit.model.w, fit.model.c, fit.model.gamma
        return nl.Fit(w, c + 7, gamma, nests, status=fit.status, on_bound=gamma > 3)

    result = nl.study(
        model, coverage, 150, runs=runs, estimators={"spy": record_counts}, workers=1
    ).squeeze()
    fit = nl.closed_form(np.concatenate(recorded)[:runs], coverage, model.nests)
    estimate, ok = jax.device_get((fit.model, fit.ok))
    deviations = (
        estimate.w - model.w,
        estimate.c - model.c,
        (estimate.gamma - model.gamma)[:, [0, 2]],
    )
    errors = np.array([np.mean(x**2, axis=1) for x in deviations])
    utility_errors = np.maximum(abs(deviations[1]), abs(deviations[0] + deviations[1])).max(1)
    assert 0.01 < 1 - ok.mean() < 0.5
    expected = {
        "mse": errors[:, ok].mean(1),
        "mse_stderr": errors[:, ok].std(1, ddof=1) / np.sqrt(ok.sum()),
        "squared_bias": [np.mean(x[ok].mean(0) ** 2) for x in deviations],
        "utility_error": utility_errors[ok].mean(),
        "run_error": errors[:, :3],
        "failed": 1 - ok.mean(),
        "failed_by_reason": np.bincount(fit.status, minlength=len(nl.Status))[1:] / runs,
        "non_rum": (estimate.gamma < 1).any(1).mean(),
        "on_bound": (estimate.gamma > 3).any(1).mean(),
    }
    for name, values in expected.items():
        np.testing.assert_allclose(result[name], values, rtol=1e-6, err_msg=name)
    quantiles = np.quantile(errors[:, ok], result.level, axis=1, method="inverted_cdf")
    np.testing.assert_allclose(result.error_quantile, quantiles.T, rtol=0.02)


def test_result_depends_on_the_seed_but_not_on_workers_or_other_points(paper, small_blocks):
    study = functools.partial(nl.study, *paper, runs=7000, known_gamma=KNOWN_AND_LEARNED)
    first = study([10**4, 10**5], workers=1)
    xr.testing.assert_identical(first, study([10**4, 10**5], workers=3))
    xr.testing.assert_equal(first.sel(samples=[10**5]), study(10**5))
    xr.testing.assert_equal(first.run_error, study([10**4, 10**5], runs=5).run_error)
    on_grid = study([10**4, 10**5], gamma_grid={1: [5, 2]}).sel(gamma_1=2, drop=True)
    xr.testing.assert_equal(first.mse, on_grid.mse)
    assert (study([10**4, 10**5], seed=1).utility_error != first.utility_error).all()


def test_new_values_and_names_compile_nothing(paper, compilations):
    nl.study(*paper, 100, runs=10, known_gamma=KNOWN_AND_LEARNED)
    named = nl.NestedLogit(paper[0].w, paper[0].c, 2, ["a", "a", "b", "b"])
    compilations.clear()
    options = {"runs": 5000, "seed": 2**62, "known_gamma": KNOWN_AND_LEARNED, "gamma_grid": [1, 3]}
    assert nl.study(named, paper[1], [7, 10**12], **options).nest.values.tolist() == ["a", "b"]
    assert not compilations


def test_gpu_path_matches_cpu_and_has_no_host_callback(paper, emulate_gpu):
    """That code runs on the CPU here, and is lowered for CUDA."""
    expected = nl.study(*paper, 100, runs=5000, known_gamma=KNOWN_AND_LEARNED).sel(
        known_gamma=False
    )
    emulate_gpu()
    # Other names for the nests, so that nothing traced for the CPU is used again.
    model = nl.NestedLogit(paper[0].w, paper[0].c, {"g": 1.5, "pu": 2}, ["g", "g", "pu", "pu"])
    np.testing.assert_allclose(
        nl.study(model, paper[1], 100, runs=5000).mse, expected.mse, rtol=1e-6
    )

    job = Experiment.from_arguments(model, paper[1], 100).job
    (program,) = job.programs
    plan, data = lanes.BlockPlan(program.choose_sizes()), get_data(job.get_arguments(0))
    shape, arguments = block.prepare_block(plan, data, range(5000), keep=0)
    assert 5000 < shape.width < block.BlockShape.from_plan(plan, 10**7, keep=0).width
    traced = jax.jit(functools.partial(block.compute_block, program, shape)).trace(*arguments)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.while" in text
    for operation in ("callback", "stablehlo.send", "stablehlo.recv", "feed"):
        assert operation not in text


def test_errors_are_nan_where_most_runs_failed(paper):
    result = nl.study(*paper, [3, 10**4], runs=100, known_gamma=KNOWN_AND_LEARNED).sel(
        parameter="w"
    )
    assert (result.failed_by_reason.sel(samples=3, reason="zero_count") == 1).all()
    for name in ("mse", "mse_stderr", "error_quantile", "squared_bias", "utility_error"):
        assert result[name].sel(samples=3).isnull().all()
        assert result[name].sel(samples=10**4).notnull().all()


def test_result_and_inputs_round_trip_through_netcdf(paper, tmp_path):
    model = nl.NestedLogit(paper[0].w, paper[0].c, 2, ["a/b", "a/b", "=c", "=c"])
    result = nl.study(model, paper[1], 100, runs=10, seed=5, gamma_grid={"a/b": [1, 3]})
    result.to_netcdf(tmp_path / "result.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "result.nc"), result)
    assert (result.seed, result.runs, result.jax_version) == (5, 10, jax.__version__)
    assert result.true_gamma.values.tolist() == [[1, 2], [3, 2]]
    np.testing.assert_array_equal(result.coverage, paper[1])


def test_a_long_study_shows_progress_on_a_terminal(paper, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    nl.study(*paper, 100, runs=2000, known_gamma=KNOWN_AND_LEARNED)
    assert "2,000 runs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"estimators": ["mle"], "gamma_grid": [2, 200]}, "gamma of 200 is outside the bounds"),
        ({"estimators": {"m": functools.partial(nl.mle, gamma_bounds=(1.8, 9))}}, "gamma of 1.5"),
        ({"estimators": ["closedform"]}, "did you mean 'closed_form'"),
        ({"estimators": [nl.mle]}, "map names to functions"),
        ({"estimators": {"mine": lambda *_: jnp.zeros(4)}}, "must return an nljax.Fit"),
        ({"estimators": {"mine": lambda n, x, nests: 0}, "known_gamma": True}, "gamma=None"),
        ({"estimators": []}, "empty"),
        ({"samples": [10, 10]}, "none repeated"),
        ({"samples": []}, "one or more"),
        ({"runs": 0}, "runs must be"),
        ({"known_gamma": [1.5, 2]}, "known_gamma must be"),
        ({"gamma_grid": [0, 1]}, "above 0"),
        ({"gamma_grid": {2: [1]}}, "no nest 2"),
        ({"gamma_grid": dict.fromkeys([0, 1], range(1, 2000))}, "coarser grid"),
        ({"coverage": np.full((3, 4), 0.25)}, "Target 0 has the same coverage"),
    ],
)
def test_invalid_arguments_are_rejected(paper, options, message):
    with pytest.raises(ValueError, match=message):
        Experiment.from_arguments(
            **{"model": paper[0], "coverage": paper[1], "samples": 100} | options
        )


@pytest.mark.parametrize(("mixin", "expected"), [(str, "air"), (None, "AIR")])
def test_enum_keys_label_attackers_designs_and_estimators(paper, mixin, expected):
    (key,) = enum.Enum("Mode", {"AIR": "air"}, type=mixin)
    estimators = {key if mixin else expected: "closed_form"}  # Their names must be strings.
    result = nl.study({key: paper[0]}, {key: paper[1]}, 10**6, runs=2, estimators=estimators)
    for dimension in ("attacker", "design", "estimator"):
        assert result[dimension].values.tolist() == [expected]


def test_legend_lies_within_the_figure(paper):
    result = nl.study(*paper, [100, 1000], runs=100, known_gamma=[True, False])
    known = result.sel(known_gamma=True)
    for view in (known, known.sel(parameter="w"), known.assign_coords(estimator=["long " * 40])):
        figure = nl.plot.convergence(view)
        figure.draw_without_rendering()
        assert figure.bbox.containsx(figure.legends[0].get_window_extent().x0)
        assert figure.bbox.containsx(figure.legends[0].get_window_extent().x1)
        plt.close(figure)
