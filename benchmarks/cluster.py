"""Client-side overhead of a Dask cluster. Run with `python -m benchmarks.cluster`."""

import functools
import time
from concurrent.futures import Executor
from unittest import mock

import xarray as xr
from distributed import Client, LocalCluster

import nljax as nl
from benchmarks.common import build_instance, print_header, print_row, time_call
from nljax._backend.device import count_cores
from nljax.montecarlo import cluster


class CountingExecutor(Executor):
    def __init__(self, client):
        self.executor, self.task_count = client.get_executor(pure=False), 0

    def submit(self, function, *args):
        self.task_count += 1
        return self.executor.submit(function, *args)


def compare_executors(client, shape):
    model, coverage = build_instance(shape)
    run_study = functools.partial(nl.study, model, coverage, [10**6, 10**9], progress=False)
    runs = 4 * 10**8 * count_cores() // coverage.size
    for executor in (None, client):
        run_study(runs=runs // 100, executor=executor)
    thread_seconds, expected = time_call(run_study, runs=runs, repeats=1)
    cluster_seconds, actual = time_call(run_study, runs=runs, executor=client, repeats=1)
    xr.testing.assert_identical(actual, expected)
    # Short tasks arrive as often as a large cluster's would, so idle time is not what is measured.
    with mock.patch.object(cluster, "TASK_SECONDS", cluster.TASK_SECONDS / 40):
        executor, start_time = CountingExecutor(client), time.process_time()
        run_study(runs=runs // 2, executor=executor)
    task_seconds = (time.process_time() - start_time) / executor.task_count
    max_workers = round(cluster.TASK_SECONDS / task_seconds)
    print_row(shape, thread_seconds, cluster_seconds, 1e3 * task_seconds, max_workers)


def main():
    """The scheduler runs in this process, so its time and the client's are counted together."""
    print_header("nests", "threads, s", "cluster, s", "client ms per task", "maximum workers")
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(count_cores(), **options) as local_cluster, Client(local_cluster) as client:
        for shape in ("2x2", "20x10"):
            compare_executors(client, shape)


if __name__ == "__main__":
    main()
