import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr

import nljax as nl


@pytest.fixture(scope="module")
def result(paper):
    grid = {0: [1, 2, 16], 1: [2, 3]}
    return nl.study(*paper, [5, 30, 10**5], runs=500, known_gamma=[True, False], gamma_grid=grid)


def test_convergence_draws_w_with_gamma_known_and_marks_failures(result):
    point = result.sel(gamma_0=2, gamma_1=2, estimator="closed_form")
    _, axes = plt.subplots(1, 3)
    assert nl.plot.convergence(point, axes) is axes[0].figure
    *runs, mean, _, flagged, nan_markers, bound = axes[0].lines
    np.testing.assert_array_equal(
        bound.get_ydata(), point.crlb.sel(parameter="w", known_gamma=True)
    )
    np.testing.assert_array_equal(mean.get_ydata(), point.mse.sel(parameter="w", known_gamma=True))
    assert (len(runs), list(flagged.get_xdata()), list(nan_markers.get_xdata())) == (
        3,
        [5, 30],
        [5],
    )
    assert len(nl.plot.convergence(point.sel(parameter="c")).axes) == 1
    with pytest.raises(ValueError, match=r"result.sel\(gamma_0="):
        nl.plot.convergence(result)


def test_gamma_sweep_hatches_cells_above_the_failure_threshold(result):
    errors = nl.plot.gamma_sweep(result).axes[0]
    view = result.sel(parameter="w", known_gamma=True, samples=10**5).squeeze()
    np.testing.assert_array_equal(errors.images[0].get_array().filled(np.nan), view.mse.T)
    assert len(errors.collections[0].get_paths()) == (view.failed > 0.05).sum() == 2


def test_one_dimensional_gamma_sweep_is_drawn_against_sample_size(result):
    figure = nl.plot.gamma_sweep(result.sel(gamma_1=2))
    assert figure.axes[0].get_ylabel() == "attacks per coverage"
    np.testing.assert_array_equal(figure.axes[1].lines[0].get_ydata(), result.rho.sel(gamma_1=2))


def test_gamma_sweep_accepts_concatenated_studies(result):
    parts = [result.isel(gamma_1=0, samples=[index]) for index in range(2)]
    figure = nl.plot.gamma_sweep(xr.concat(parts, "samples", data_vars="all"))
    assert figure.axes[0].images[0].get_array().shape == (2, 3)


def test_gamma_sweep_accepts_studies_concatenated_over_different_grids(result):
    line = result.isel(gamma_1=0)
    parts = [line.isel(samples=[1], gamma_0=[0, 1]), line.isel(samples=[2], gamma_0=[1, 2])]
    figure = nl.plot.gamma_sweep(xr.concat(parts, "samples", data_vars="all", join="outer"))
    np.testing.assert_array_equal(figure.axes[1].lines[0].get_ydata(), line.rho)


def test_convergence_accepts_string_levels_of_a_concatenated_dimension(result):
    parts = [result.isel(gamma_0=index, gamma_1=0, drop=True) for index in range(2)]
    levels = xr.DataArray(["low", "high"], dims="gamma_case")
    figure = nl.plot.convergence(xr.concat(parts, levels, data_vars="all"))
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert labels[:2] == ["low, median", "high, median"]
