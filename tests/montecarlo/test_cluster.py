import functools
import itertools
import multiprocessing
import os
import pickletools
import signal
import socket
import sqlite3
import subprocess
import sys
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing

import cloudpickle
import jax
import jax.numpy as jnp
import pytest
import xarray as xr
from distributed import Client, LocalCluster
from typer.testing import CliRunner

import nljax as nl
from nljax.cli import app
from nljax.montecarlo import cluster, runner, workers

GRID = {"scale": {"small": jnp.ones(2), "large": jnp.full(2, 9.0)}}
TRIAL = "lambda key, scale: {'x': scale[0] * jax.random.normal(key)}"
simulate = functools.partial(nl.simulate, eval(TRIAL, {"jax": jax}), GRID, runs=30_000, keep=600)


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # The killed worker's sockets.
def test_cluster_result_is_unchanged_if_a_worker_is_killed(paper, monkeypatch, tmp_path):
    expected, killed = simulate(runs=10**6), []
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": tmp_path}
    with (
        LocalCluster(2, threads_per_worker=1, **options) as local,
        Client(local, set_as_default=False) as client,
    ):
        pids = client.run(os.getpid)

        def kill_busy_worker(partials, new, merge=runner.append_partial):
            busy = [address for address, tasks in client.processing().items() if tasks]
            if busy and not killed:
                killed.append(os.kill(pids[busy[0]], signal.SIGKILL))
            return merge(partials, new)

        monkeypatch.setattr(runner, "append_partial", kill_busy_worker)
        xr.testing.assert_identical(simulate(runs=10**6, executor=client), expected)
        assert killed

        expected = nl.study(*paper, 100, runs=500, known_gamma=[True, False])
        model, coverage = jax.tree.map(lambda x: x.tolist(), paper)
        (tmp_path / "study.toml").write_text(
            f"samples = [100]\nknown_gamma = [true, false]\ncoverage = {coverage}\n"
            f"[attacker]\nw = {model.w}\nc = {model.c}\ngamma = [1.5, 2]\nnests = [0, 0, 1, 1]"
        )
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(runner, "open_local_pool", None)
        command = f"study study.toml --out out --runs 500 --scheduler {local.scheduler_address}"
        assert CliRunner().invoke(app, command, catch_exceptions=False).exit_code == 0
        xr.testing.assert_identical(xr.load_dataset("out/convergence.nc"), expected)


START_CLUSTER = """
import sys, distributed
options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "local_directory": sys.argv[1]}
cluster = distributed.LocalCluster(1, processes=False, protocol="tcp", **options)
print(cluster.scheduler_address, flush=True)
sys.stdin.read()
"""


@pytest.mark.filterwarnings("ignore::ResourceWarning")  # The killed scheduler's sockets.
def test_lost_scheduler_raises_and_flushes_the_checkpoint(monkeypatch, tmp_path):
    def kill_scheduler(partials, new, merge=runner.append_partial):
        process.kill()
        return merge(partials, new)

    monkeypatch.setattr(runner, "append_partial", kill_scheduler)
    command, pipe = [sys.executable, "-c", START_CLUSTER, tmp_path], subprocess.PIPE
    with (
        subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as process,
        Client(process.stdout.readline().strip(), set_as_default=False) as client,
        pytest.raises(ConnectionError, match="Dask scheduler was lost"),
    ):
        simulate(runs=10**9, executor=client, checkpoint=tmp_path / "checkpoint")
    with closing(sqlite3.connect(tmp_path / "checkpoint")) as database:
        assert database.execute("SELECT max(stop) FROM pieces").fetchone()[0] > 0


ON_TWO_DEVICES = f"""
import sys, jax, nljax as nl
from nljax._backend import cache

jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
grid = {{"scale": {{"small": jax.numpy.ones(2), "large": jax.numpy.full(2, 9.0)}}}}
nl.simulate({TRIAL}, grid, runs=10**6, keep=600).to_netcdf(sys.argv[1])

def get_device_ids():
    programs = (code for code, _ in cache.executables.entries.values())
    return sorted(code.runtime_executable().local_devices()[0].id for code in programs)

assert get_device_ids() == [0, 1], get_device_ids()
with jax.default_device(jax.devices()[1]):
    nl.simulate(lambda key: {{"x": 1}}, runs=10**6)
    assert nl.examples.two_by_two()[0].log_probs([0] * 4).device.id == 1
assert get_device_ids() == [0, 1, 1, 1], get_device_ids()
"""


def test_blocks_run_on_every_device(tmp_path):
    subprocess.run([sys.executable, "-c", ON_TWO_DEVICES, tmp_path / "result.nc"], check=True)
    with jax.default_device("cpu"):
        xr.testing.assert_identical(xr.load_dataset(tmp_path / "result.nc"), simulate(runs=10**6))


class RecordingExecutor(ThreadPoolExecutor):
    def __init__(self):
        super().__init__(1)
        self.modules = set()

    def submit(self, function):
        self.last_task = cloudpickle.dumps(function)
        operations = pickletools.genops(self.last_task)
        self.modules |= {text for _, text, _ in operations if isinstance(text, str)}
        return super().submit(function)


def test_pickled_tasks_contain_no_jax_arrays():
    with RecordingExecutor() as executor:
        xr.testing.assert_identical(simulate(executor=executor), simulate())
    assert any(name.startswith("numpy") for name in executor.modules)
    assert not any(name.startswith(("jax.", "jaxlib", "equinox")) for name in executor.modules)


def test_worker_with_another_digest_is_rejected(monkeypatch):
    def load_other_trial(packed, loads=cluster.pickle.loads):
        trial, config = loads(packed)
        function = trial.function._replace(trial=lambda key, scale: {"x": 0.0})
        return trial._replace(function=function), config

    monkeypatch.setattr(cluster.pickle, "loads", load_other_trial)
    with ThreadPoolExecutor(1) as executor, pytest.raises(ValueError, match="something else than"):
        simulate(executor=executor)


def test_invalid_executors_are_rejected():
    with pytest.raises(ValueError, match="must be a Dask Client or"):
        simulate(executor="tcp://127.0.0.1:8786")
    with pytest.raises(ValueError, match="forked processes"):
        simulate(executor=ProcessPoolExecutor(1, multiprocessing.get_context("fork")))


@pytest.mark.parametrize("name", ["nljax", "jax"])
def test_late_worker_with_another_version_is_reported(name, monkeypatch):
    class OtherVersionExecutor(ThreadPoolExecutor):
        def submit(self, function):
            if function.func is cluster._run_remote_task:
                cluster._load_payload.cache_clear()
                versions = workers.get_versions() | {name: "0.0"}
                monkeypatch.setattr(cluster, "get_versions", lambda: versions)
            return super().submit(function)

    message = rf"A worker on {socket.gethostname()} \(process \d+\) has {name} 0\.0; install"
    with OtherVersionExecutor(1) as executor, pytest.raises(ValueError, match=message):
        simulate(executor=executor)


def test_failed_cancelled_and_lost_tasks_are_retried(monkeypatch):
    class FaultyExecutor(ThreadPoolExecutor):
        def submit(self, function):
            future, fault = Future(), next(faults, None)
            if fault is None:
                return super().submit(function)
            fault(future)
            return future

    def fail_future(future):
        future.set_exception(MemoryError("on a worker"))

    monkeypatch.setattr(cluster, "TIMEOUT_SECONDS", 0.2)
    with FaultyExecutor(1) as executor:
        faults = iter([fail_future, None, lambda lost: None, Future.cancel])
        xr.testing.assert_identical(simulate(executor=executor), simulate())
        assert next(faults, None) is None
        faults = itertools.repeat(fail_future)
        with pytest.raises(MemoryError, match="on a worker"):
            simulate(executor=executor)


def test_unpickling_a_task_initializes_no_backend_and_disables_preallocation():
    """A scheduler unpickles tasks. Here any start of JAX would fail."""
    with RecordingExecutor() as executor:
        simulate(executor=executor)
    program = (
        "import os, pickle, sys; pickle.load(sys.stdin.buffer); print(os.environ[sys.argv[1]])"
    )
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    environment = {key: value for key, value in os.environ.items() if key != name}
    output = subprocess.check_output(
        [sys.executable, "-c", program, name],
        input=executor.last_task,
        env=environment | {"JAX_PLATFORMS": "absent"},
    )
    assert output.strip() == b"false"
