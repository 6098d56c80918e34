import math
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray as xr

import nljax as nl
from nljax._backend import cache, compilation, tiers
from nljax._backend.device import is_cpu
from nljax.choice import model as model_module
from nljax.choice.attacker import compute_validated_log_probs
from nljax.montecarlo.block import BlockRunner

cpu_only = pytest.mark.skipif(not is_cpu(), reason="A GPU has several widths and one tier.")


@pytest.fixture
def clear_memory_caches(tmp_path, monkeypatch):
    """A function that simulates a new process. The cache directory starts empty, and is kept."""

    def clear_caches():
        monkeypatch.setattr(cache, "executables", cache.LruCache(cache._MAX_LOADED_BYTES))
        monkeypatch.setattr(cache, "_memoized", cache.LruCache(100))
        monkeypatch.setattr(compilation, "_programs", cache.LruCache(100))

    monkeypatch.setenv("NLJAX_CACHE", str(tmp_path))
    clear_caches()
    return clear_caches


def compute_log_probs(nests=(0, 0, 1)):
    model = nl.NestedLogit(np.arange(len(nests)), np.zeros(len(nests)), 2, nests)
    return np.asarray(model.log_probs(np.full(len(nests), 0.5)))


def test_a_second_process_neither_traces_nor_compiles(
    clear_memory_caches, compilations, monkeypatch
):
    expected = compute_log_probs()
    assert len(compilations) == 1
    clear_memory_caches()
    monkeypatch.setattr(model_module, "compute_choice", None)
    np.testing.assert_array_equal(compute_log_probs(["a", "a", "b"]), expected)
    assert len(compilations) == 1


def test_truncated_entries_are_replaced(clear_memory_caches, compilations, tmp_path):
    expected = compute_log_probs()
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    for _ in range(2):
        clear_memory_caches()
        np.testing.assert_array_equal(compute_log_probs(), expected)
        assert len(compilations) == 2


def test_disk_and_memory_are_bounded(clear_memory_caches, compilations, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3 * cache._MIN_ENTRY_BYTES)
    monkeypatch.setattr(cache, "executables", cache.LruCache(max_weight=1))
    for targets in (2, 3, 4):
        compute_log_probs([0] * targets)
    assert (len(list(tmp_path.iterdir())), len(cache.executables.entries)) == (3, 1)
    compute_log_probs([0] * 3)
    assert len(compilations) == 3


def test_the_cache_can_be_off_left_to_jax_or_unwritable(clear_memory_caches, tmp_path, monkeypatch):
    jax.config.update("jax_compilation_cache_dir", "the user's")
    assert cache.get_directory() is None
    jax.config.update("jax_compilation_cache_dir", None)
    monkeypatch.setenv("NLJAX_CACHE", "0")
    expected = compute_log_probs()
    assert not list(tmp_path.iterdir())
    (tmp_path / "file").touch()
    monkeypatch.setenv("NLJAX_CACHE", str(tmp_path / "file" / "cache"))
    clear_memory_caches()
    np.testing.assert_array_equal(compute_log_probs(), expected)


def test_user_code_is_keyed_on_disk_by_its_trace(clear_memory_caches, compilations):
    def compute_scaled(factor):
        class Custom(nl.Attacker):
            slope: float

            def log_probs(self, coverage):
                return jax.nn.log_softmax(factor * self.slope * coverage)

        clear_memory_caches()
        return compute_validated_log_probs(Custom(np.ones(())), np.arange(2.0))[1].item()

    assert compute_scaled(1) == compute_scaled(1) == pytest.approx(-math.log1p(math.exp(-1)))
    assert compute_scaled(2) == pytest.approx(-math.log1p(math.exp(-2)))
    assert sum("log_probs" in name for name in compilations) == 2


@cpu_only
def test_new_run_counts_sample_sizes_and_nest_names_compile_nothing(
    paper, compilations, monkeypatch
):
    monkeypatch.setenv("NLJAX_OPTIMIZE", "1")

    def sample_and_fit(nests, samples, runs):
        model = nl.NestedLogit(paper[0].w, paper[0].c, 2, nests)
        counts = nl.sample(key, model, paper[1], samples, runs)
        fit = nl.gls(counts, paper[1], model.nests)
        assert np.shape(fit.ok) == np.shape(fit.stderr.w)[:1] == (runs,)
        return fit

    key = jax.random.key(0)
    small_fit = sample_and_fit([0, 0, 1, 1], 10**6, 3)
    compilations.clear()
    sample_and_fit(["x", "x", "y", "y"], 77, 600)
    large_fit = sample_and_fit(["a", "a", "b", "b"], 10**6, 50_001)
    assert not compilations
    assert large_fit.model.nests.labels == ("a", "b")
    np.testing.assert_array_equal(np.asarray(large_fit.model.w)[:3], small_fit.model.w)


@cpu_only
def test_the_tier_depends_only_on_the_arguments_of_the_call(clear_memory_caches):
    def is_unoptimized(size):
        function(np.ones(size))
        (_, options, _), *_ = reversed(cache.executables.entries)
        return dict(options) == tiers.UNOPTIMIZED_OPTIONS

    function = compilation.cached_jit(tiers._MAX_UNOPTIMIZED_WORK // 2)(lambda x: jnp.sin(x))
    assert list(map(is_unoptimized, [2, 2, 3, 2, 2])) == [True, True, False, True, True]


def test_a_checkpoint_that_outgrows_the_unoptimized_tier_recomputes_its_runs(tmp_path, monkeypatch):
    def simulate_normal(runs, **options):
        return nl.simulate(lambda key: {"x": jax.random.normal(key)}, runs=runs, **options)

    def summarize_with_offset(blocks, *arguments, summarize=BlockRunner.summarize_point):
        """The offset simulates the different rounding of unoptimized code."""
        summary = summarize(blocks, *arguments)
        return summary._replace(
            moments=summary.moments._replace(total=summary.moments.total + arguments[-1])
        )

    monkeypatch.setenv("NLJAX_OPTIMIZE", "0")
    monkeypatch.setattr("nljax._backend.tiers._MAX_UNOPTIMIZED_WORK", 2**9 * 100)
    monkeypatch.setattr("nljax.montecarlo.block.BlockRunner.summarize_point", summarize_with_offset)
    small = simulate_normal(2**16, checkpoint=tmp_path / "checkpoint")
    xr.testing.assert_identical(
        simulate_normal(2**22, checkpoint=tmp_path / "checkpoint"), simulate_normal(2**22)
    )
    monkeypatch.setenv("NLJAX_OPTIMIZE", "1")
    assert (small.x - simulate_normal(2**16).x) * 2**16 == pytest.approx(1)


def test_an_executable_is_stored_under_the_digest_of_the_trace_that_produced_it(
    clear_memory_caches, monkeypatch
):
    factors = [1.0]
    function = compilation.cached_jit()(lambda x, kind: kind.factor() * x)
    kind = type("Custom", (), {"factor": staticmethod(lambda: factors[0])})
    monkeypatch.setenv("NLJAX_OPTIMIZE", "0")
    assert function(np.ones(()), kind) == 1
    factors[0] = 2.0
    monkeypatch.setenv("NLJAX_OPTIMIZE", "1")
    function(np.ones(()), kind)
    factors[0] = 1.0
    clear_memory_caches()
    assert function(np.ones(()), kind) == 1


def test_a_process_that_has_never_called_lapack_loads_code_that_does(clear_memory_caches):
    program = """
import jax, numpy as np
from nljax._backend.compilation import cached_jit
print(cached_jit()(jax.numpy.linalg.inv)(np.eye(2) / 4)[0, 0])
"""
    for _ in range(2):
        assert float(subprocess.check_output([sys.executable, "-c", program])) == 4
