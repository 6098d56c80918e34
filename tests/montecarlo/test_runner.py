from concurrent.futures import Future
from unittest.mock import Mock

import numpy as np

from nljax.montecarlo import cluster, runner, workers
from nljax.montecarlo.job import Job
from nljax.montecarlo.lanes import BlockPlan
from nljax.montecarlo.partial_summaries import PartialSummary
from nljax.montecarlo.trial import BlockSizes


def test_queue_ramps_up_task_duration_and_pending_count():
    """The mock workers report 100 ns per run."""
    job, sizes = Job([], np.zeros(1, int), lambda _: (), range(10**11)), []

    def submit(task):
        ((_, points, runs, _, _),) = task.ranges
        sizes.append(len(runs))
        future = Future()
        partial = PartialSummary(points.item(), runs.start, runs.stop, Mock(spec=runner.Summary))
        future.set_result(workers.TaskResult([partial], [], [], 1e-7 * len(runs)))
        return future

    hardware = workers.Hardware("cpu", [BlockPlan(BlockSizes(512, 128))])
    pool = workers.Pool(submit, hardware, 3000, cluster.TASK_SECONDS)
    results = runner.Queue(job, np.zeros(1, int), pool, is_checkpointed=False).iterate_results()
    pending_counts = [len(sizes) - completed for completed, _ in enumerate(results)]
    assert sum(sizes) == 10**11
    assert 1 < np.median(sizes) * 1e-7 < 10
    assert max(pending_counts) > 1000
