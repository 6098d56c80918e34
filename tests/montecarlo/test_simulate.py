import functools
import tracemalloc
from unittest.mock import Mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr
from scipy import stats

import nljax as nl
from nljax.montecarlo import block
from nljax.montecarlo.trial import derive_run_key

GRID = {"shift": [0, 2.5], "scale": {"narrow": (1e-3, 1e9), "wide": (2.0, 0.0)}}


def draw_measures(key, shift, scale, run):
    first, second = jax.random.split(jax.random.fold_in(key, 3))
    z = shift + jax.random.normal(first, (3,))
    return {
        "mean": scale[1] + scale[0] * z.mean(),
        "logs": jnp.log(z),
        "rejects": abs(z[0]) > 1.96,
        "dice": jax.random.randint(second, (), 1, 7),
        "number": run,
    }


def test_variables_match_numpy_statistics_of_the_vmapped_trial(tmp_path):
    runs = 3000
    result = nl.simulate(draw_measures, GRID, runs=runs, seed=7, keep=runs + 5)
    keys = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.key(7), np.arange(runs))
    vmapped_trial = jax.jit(jax.vmap(draw_measures, (0, None, None, 0)))
    for name, scale in GRID["scale"].items():
        point = result.sel(shift=2.5, scale=name)
        expected_runs = jax.device_get(vmapped_trial(keys, 2.5, scale, np.arange(runs)))
        for measure, values in expected_runs.items():
            assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-4, err_msg=measure)
            np.testing.assert_allclose(point[f"{measure}_runs"], values, rtol=1e-9)
            assert point[f"{measure}_runs"].dtype == values.dtype
            assert_close(point[measure], np.nanmean(values, 0))
            assert_close(point[f"{measure}_sd"], np.nanstd(values, 0, ddof=1))
            assert_close(point[f"{measure}_stderr"], stats.sem(1.0 * values, nan_policy="omit"))
            assert_close(point[f"{measure}_missing"], np.isnan(values).mean(0))
            if values.ndim == 1:
                expected = np.quantile(1.0 * values, result.level, method="inverted_cdf")
                error = abs(point[f"{measure}_quantile"] - expected)
                assert (
                    error <= (0.01 * values.std() if measure == "mean" else 0.02 * expected)
                ).all()
    assert "logs_quantile" not in result
    power = stats.norm.sf(1.96 - result["shift"]) + stats.norm.cdf(-1.96 - result["shift"])
    assert (abs(result.rejects.T - power) < 4 * result.rejects_stderr.T).all()
    result.to_netcdf(tmp_path / "result.nc")
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "result.nc"), result)

    options = {"seed": 7, "only": 2345, "keep": runs, "checkpoint": tmp_path / "unused"}
    replayed = nl.simulate(draw_measures, GRID, **options)
    xr.testing.assert_equal(replayed.logs_runs, result.logs_runs.sel(kept=[2345]))
    xr.testing.assert_equal(replayed["mean"], result.mean_runs.sel(kept=2345, drop=True))
    assert not (tmp_path / "unused").exists()


def test_a_replayed_run_prints_once(capsys):
    def print_run(key, run):
        jax.debug.print("run {}", run)
        return {"one": 1}

    nl.simulate(print_run, only=10**11)
    assert capsys.readouterr().out == f"run {10**11}\n"


def test_keys_do_not_repeat_after_four_billion_runs():
    derive_key = jax.jit(lambda run: jax.random.key_data(derive_run_key(jnp.array(2**40), run)))
    low, high = derive_key(5), derive_key(5 + 2**32)
    expected = jax.random.key_data(jax.random.fold_in(jax.random.key(2**40), 5))
    assert low.tolist() == expected.tolist() != high.tolist()


def test_linear_algebra_in_worker_threads_is_correct():
    def invert_wishart(key):
        x = jax.random.normal(key, (60, 30))
        return {"trace": jnp.linalg.inv(x.T @ x).trace()}

    result = nl.simulate(invert_wishart, runs=2048, workers=2)
    assert abs(result.trace - 30 / (60 - 30 - 1)) < 4 * result.trace_stderr


def test_result_is_bitwise_independent_of_workers_and_resumption(
    small_blocks, tmp_path, monkeypatch
):
    simulate = functools.partial(nl.simulate, draw_measures, GRID, keep=700)
    spy = Mock(wraps=block.BlockRunner.summarize_point)
    monkeypatch.setattr(block.BlockRunner, "summarize_point", lambda *arguments: spy(*arguments))
    for runs, new_blocks in [(2, 1), (1700, 4), (1700, 0), (2048, 1), (5000, 6)]:
        spy.reset_mock()
        result = simulate(runs=runs, checkpoint=tmp_path / "new" / "checkpoint", workers=3)
        assert spy.call_count == 4 * new_blocks
        xr.testing.assert_identical(result, simulate(runs=runs, workers=1))


def test_host_memory_does_not_grow_with_runs():
    def measure_peak_bytes(runs):
        tracemalloc.start()
        nl.simulate(lambda key, run: {"x": run % 1000}, runs=runs, workers=2)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    measure_peak_bytes(1)
    growth = measure_peak_bytes(4 * 10**6) - measure_peak_bytes(4 * 10**5)
    assert growth < 10**6  # One number for each run would be 29 MB.


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"grid": GRID | {"shift": [0, 2]}}, "differs in grid"),
        ({"grid": GRID | {"scale": GRID["scale"] | {"wide": (3.0, 0.0)}}}, "differs in grid"),
        ({"seed": 1}, "differs in seed"),
        ({"keep": 0}, "differs in keep"),
        ({"trial": lambda key, shift, scale: {"other": shift}}, "differs in measures"),
        ({"runs": 9}, "already holds 10 runs"),
    ],
)
def test_checkpoint_of_another_job_is_rejected(small_blocks, tmp_path, change, message):
    arguments = {"trial": draw_measures, "grid": GRID, "runs": 10, "keep": 700}
    arguments["checkpoint"] = tmp_path / "checkpoint"
    nl.simulate(**arguments)
    with pytest.raises(ValueError, match=message):
        nl.simulate(**arguments | change)


@pytest.mark.parametrize(
    ("trial", "grid", "message"),
    [
        (lambda key: 1.0, {}, "return its measures by name"),
        (lambda key: {"x": "text"}, {}, "must be a real number"),
        (lambda key: {"x": 1j}, {}, "must be a real number"),
        (lambda key: {"x": 1, 2: 1}, {}, "needs a name"),
        (lambda key: {"a/b": 1}, {}, "needs a name"),
        (lambda key: {"x": 1, "x_sd": 1}, {}, "needs the name 'x_sd'"),
        (lambda key, x: {"x": x}, {"x": [1]}, "needs the name 'x'"),
        (lambda key, n: {"x": jnp.ones((1,) * n)}, {"n": [0, 1]}, "as many axes at every point"),
        (lambda key, a: {}, {"b": [1]}, r"takes \(key, b\)"),
        (lambda key, level: {}, {"level": [0.05]}, "cannot be called 'level'"),
        (lambda key, a: {}, {"a": [1, 1.0]}, "repeats a level"),
        (lambda key, a: {}, {"a": []}, "must list numbers"),
        (lambda key, a: {}, {"a": [[1, 2]]}, "map names to values"),
        (lambda key, a, b: {}, {"a": range(2000), "b": range(2000)}, "coarser"),
    ],
)
def test_invalid_trials_and_grids_are_rejected(trial, grid, message):
    with pytest.raises(ValueError, match=message):
        nl.simulate(trial, grid)


def test_trial_may_shadow_jax_function_names_and_use_python_integers():
    @jax.jit
    def quantile(u, mean, spread):  # It has the name of a JAX function on purpose.
        return mean + spread * u

    def compute_measures(key, n, run):
        median = jnp.median(run + jnp.arange(3))
        return {"custom": quantile(run, 10, 2), "median": median, "cube": n**3, "tiny": 2**-n}

    result = nl.simulate(compute_measures, {"n": [2, 10**7]}, runs=3).to_dataarray().sel(level=0.5)
    medians = result.sel(variable=["custom", "median", "cube", "tiny"])
    np.testing.assert_allclose(medians, [[12, 12], [2, 2], [8, 1e21], [0.25, 0]])
