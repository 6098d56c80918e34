"""A block of several points gives each point the result of a single-point block."""

import functools
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import nljax as nl
from nljax.montecarlo import lanes, runner
from nljax.montecarlo.block import BlockRunner
from nljax.montecarlo.trial import BlockSizes

GRID = {"shift": np.linspace(-2, 2, 37), "rule": ["max", "min"]}


def draw_measures(key, shift, rule, run):
    draws = shift + jax.random.normal(key, (3,))
    return {
        "extreme": draws.max() if rule == "max" else draws.min(),
        "log": jnp.log(draws[0] - 3),  # It is NaN in every run at the lowest shifts.
        "offset": 1e9 + 1e-3 * draws,
        "parity": run % 2,
    }


run_simulation = functools.partial(nl.simulate, draw_measures, GRID, keep=5)


@pytest.fixture
def grid_calls(monkeypatch):
    """Counts the blocks of several points."""
    spy = Mock(wraps=BlockRunner.summarize_grid)
    monkeypatch.setattr(BlockRunner, "summarize_grid", lambda *arguments: spy(*arguments))
    return spy


def assert_matches_single_points(run_job, grid_calls, monkeypatch, rtol=1e-9):
    grid_calls.reset_mock()
    actual = run_job()
    assert grid_calls.called
    with monkeypatch.context() as patch:
        patch.setattr(lanes, "_MAX_REPEATED_CACHES", 0)
        grid_calls.reset_mock()
        expected = run_job()
    assert not grid_calls.called
    xr.testing.assert_allclose(actual, expected, rtol=rtol, atol=1e-9)


@pytest.mark.parametrize("runs", [1, 7, 130, 2000])
def test_simulate_matches_single_points(runs, grid_calls, monkeypatch):
    assert_matches_single_points(lambda: run_simulation(runs=runs), grid_calls, monkeypatch, 1e-4)


def test_gpu_blocks_match_cpu_blocks_in_one_call_for_each_kind(grid_calls, emulate_gpu):
    expected = run_simulation(runs=130)
    emulate_gpu()
    grid_calls.reset_mock()
    xr.testing.assert_allclose(run_simulation(runs=130), expected, rtol=1e-4)
    assert grid_calls.call_count == len(GRID["rule"])


def shrink_estimate(counts, coverage, nests, gamma=None):
    fit = nl.closed_form(counts, coverage, nests, gamma=gamma)
    return nl.Fit(0.9 * fit.model.w, fit.model.c, fit.model.gamma, nests, status=fit.status)


def test_study_matches_single_points_with_a_custom_estimator(paper, grid_calls, monkeypatch):
    model, coverage = paper
    attackers = nl.NestedLogit(model.w * np.array([[1], [0.5]]), model.c, model.gamma, model.nests)
    options = {
        "estimators": {"shrunk": shrink_estimate},
        "known_gamma": True,
        "gamma_grid": {1: [1, 2, 3, 4]},
        "measures": ["divergence"],
        "keep": 2,
    }
    designs = {"paper": coverage, "mirrored": 1 - coverage}
    study = functools.partial(nl.study, attackers, designs, [20, 10**6], runs=50, **options)
    assert_matches_single_points(study, grid_calls, monkeypatch)
    point = study().sel(attacker=1, design="mirrored", gamma_1=3, samples=10**6).squeeze()
    truth = nl.NestedLogit(model.w / 2, model.c, [1.5, 3], model.nests)
    bound = nl.cramer_rao(truth, 1 - coverage, 10**6, known_gamma=True)
    assert point.crlb[0] == pytest.approx(bound.w.mean().item())
    assert point.rho == pytest.approx(truth.probs(1 - coverage).min().item())
    assert point.true_gamma.values.tolist() == [1.5, 3]


def test_tournament_matches_single_points(grid_calls, monkeypatch):
    shape = {"layers": (1,), "leader_actions": 2, "follower_actions": 2, "features": 2}
    options = {"games": 2, "episodes": 10, "rationality": np.arange(32)}
    tournament = functools.partial(nl.tournament, {"": nl.dynamic.Random()}, **options, **shape)
    assert_matches_single_points(tournament, grid_calls, monkeypatch)


def test_grid_is_bitwise_independent_of_workers_and_resumption(tmp_path, grid_calls, monkeypatch):
    def interrupt_after_first_result(queue, iterate=runner.Queue.iterate_results):
        yield next(iterate(queue))
        raise KeyboardInterrupt

    resume = functools.partial(run_simulation, checkpoint=tmp_path / "checkpoint")
    expected = run_simulation(runs=2000, workers=1)
    block_count = grid_calls.call_count
    resume(runs=130)
    with monkeypatch.context() as patch:
        patch.setattr(runner.Queue, "iterate_results", interrupt_after_first_result)
        with pytest.raises(KeyboardInterrupt):
            resume(runs=2000)
    for expected_calls in (block_count - 1, 0):
        grid_calls.reset_mock()
        xr.testing.assert_identical(resume(runs=2000, workers=3), expected)
        assert grid_calls.call_count == expected_calls
    with ThreadPoolExecutor(2) as executor:
        xr.testing.assert_identical(run_simulation(runs=2000, executor=executor), expected)
    xr.testing.assert_identical(resume(runs=70_000), run_simulation(runs=70_000))


def test_new_grid_sizes_and_run_counts_compile_nothing(compilations):
    run_simulation(runs=3)
    compilations.clear()
    nl.simulate(draw_measures, GRID | {"shift": np.linspace(0, 1, 700)}, runs=300, keep=5)
    assert not compilations


@given(st.integers(2, 10**6), st.integers(1, 2**15), st.sampled_from([1, 8, 128]))
def test_cpu_plan_holds_all_runs_and_fills_a_quarter_of_its_lanes(points, runs, chunks):
    plan = lanes._plan_cpu_blocks(BlockSizes(512, chunks), points, runs)
    if plan.point_count > 1:
        assert runs <= plan.runs_per_block
        lane_count = 512 * -(-points // plan.point_count) * -(-runs // (512 // plan.point_count))
        assert lane_count <= max(4 * points * runs, 512)
