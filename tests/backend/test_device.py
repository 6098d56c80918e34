import math

import jax
import numpy as np
import pytest

import nljax as nl
from nljax import checks
from nljax._backend import cgroup, device

VERSION_2 = {
    "membership": "0::/slurm/job_7/step_0\n",
    "slurm/job_7/memory.max": "2000000000",
    "slurm/job_7/memory.current": "1900000000",
    "slurm/job_7/memory.stat": "anon 5\ninactive_file 400000000\n",
    "slurm/job_7/cpu.max": "150000 100000",
    "slurm/job_7/step_0/memory.max": "max",
    "slurm/job_7/step_0/memory.current": "5",
    "slurm/job_7/step_0/cpu.max": "max 100000",
}
VERSION_1_IN_DOCKER = {
    "membership": "4:memory:/docker/ab12\n3:cpu,cpuacct:/docker/ab12\n1:name=systemd:/\n",
    "memory/memory.limit_in_bytes": "2000000000",
    "memory/memory.usage_in_bytes": "1500000000",
    "cpu,cpuacct/cpu.cfs_quota_us": "150000",
    "cpu,cpuacct/cpu.cfs_period_us": "100000",
}
VERSION_1_IN_ANOTHER_ORDER = VERSION_1_IN_DOCKER | {
    "membership": "4:memory:/\n3:cpuacct,cpu:/\n",
    "memory/memory.usage_in_bytes": "1900000000",
    "memory/memory.stat": "active_file 1\ntotal_active_file 400000000\n",
}
VERSION_2_THROTTLED = VERSION_2 | {
    "slurm/job_7/memory.max": "max",
    "slurm/job_7/memory.high": "2000000000",
    "slurm/job_7/memory.stat": "active_file 300000000\ninactive_file 100000000\n",
}


@pytest.mark.parametrize(
    "files", [VERSION_2, VERSION_2_THROTTLED, VERSION_1_IN_DOCKER, VERSION_1_IN_ANOTHER_ORDER]
)
def test_cgroup_limits_are_respected(files, paper, tmp_path, monkeypatch):
    monkeypatch.setattr(cgroup, "ROOT", tmp_path)
    monkeypatch.setattr(cgroup, "MEMBERSHIP", tmp_path / "membership")
    assert cgroup.get_cpu_quota() == cgroup.get_free_bytes() == math.inf
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(device, "_get_cpu_quota", cgroup.get_cpu_quota)
    assert device.count_cores() == 2
    with pytest.raises(ValueError, match=r"1\.0 GB .* 0\.5 GB free in this container or batch job"):
        nl.sample(jax.random.key(0), *paper, 10, runs=10**7)


def test_a_gpus_memory_in_use_is_counted(emulate_gpu, monkeypatch):
    emulate_gpu()
    statistics = {"bytes_limit": 6 * 10**9, "bytes_in_use": 5 * 10**9}
    monkeypatch.setattr(device, "get_memory_statistics", lambda: statistics)
    with pytest.raises(ValueError, match=r"the limit is the 1\.0 GB free for JAX on"):
        device.require_memory("This", 2 * 10**8, "")


def test_a_tpu_and_32_bit_mode_are_rejected(monkeypatch):
    with jax.enable_x64(False), pytest.raises(ValueError, match="JAX has them turned off"):
        nl.examples.two_by_two()
    monkeypatch.setattr(device, "get_platform", lambda: "tpu")
    with pytest.raises(ValueError, match="this TPU device lacks; set JAX_PLATFORMS=cpu"):
        nl.examples.two_by_two()


def test_a_gpu_leaves_at_most_a_quarter_of_its_lanes_idle_in_few_sizes():
    runs = np.unique(np.geomspace(2**16, 10**8, 500).astype(int)).tolist()
    lanes = np.array([device.choose_gpu_width(count, 2**20) for count in runs])
    assert (-(-np.array(runs) // lanes) * lanes <= 1.25 * np.array(runs)).all()
    assert len(set(lanes)) == 4


def test_gpu_batch_slices_give_the_same_counts_as_the_cpu(paper, emulate_gpu):
    expected = nl.sample(jax.random.key(0), *paper, 10**4, runs=20_001)
    emulate_gpu()
    np.testing.assert_array_equal(
        nl.sample(jax.random.key(0), *paper, 10**4, runs=20_001), expected
    )


def test_checking_counts_on_a_gpu_creates_no_empty_array(emulate_gpu):
    """XLA compiles one in a time that is proportional to its other axes."""
    emulate_gpu()
    jaxpr = jax.make_jaxpr(lambda counts: checks.check_counts(counts, (3, 4)))(np.ones((5, 3, 4)))
    assert all(variable.aval.size for equation in jaxpr.eqns for variable in equation.outvars)
