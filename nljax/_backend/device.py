"""Query the device, core count and free memory, and choose chunk widths."""

import functools
import math
import os
from typing import Any

import jax
import numpy as np
import psutil

from nljax._backend import cgroup

_CACHED_CELLS = 2**17
"""An array of this many numbers is 1 MiB, about the size of a core's private cache."""

_MAX_CHUNK_CELLS = 2**19
"""A chunk may outgrow the cache this far to keep 128 runs, which fill its vector loops."""

_GPU_BYTES_PER_CELL = 2**12
"""Room for some 500 arrays of a chunk's size, several times what any kernel holds."""

_MIN_GPU_LANES = 2**14
"""Fewer leave most of a large GPU idle, and take as long."""

_ALIGNMENT = 64
"""In bytes: what XLA asks of an array on a CPU. NumPy promises less."""

_MIN_CHECKED_BYTES = 2**26
"""In bytes. Asking the system how much is free would cost a small call more than its work."""


def get_device() -> Any:
    """The one that `jax.default_device` names, or else the first."""
    return list_devices()[0]


def list_devices() -> list[Any]:
    """Only the one that `jax.default_device` names, or all of the platform that it names."""
    default = jax.config.jax_default_device  # pyright: ignore[reportAttributeAccessIssue]
    is_platform = default is None or isinstance(default, str)
    return jax.local_devices(backend=default) if is_platform else [default]


def get_platform() -> str:
    return get_device().platform


def is_cpu() -> bool:
    return get_platform() == "cpu"


def materialize_on_gpu(arrays: Any) -> Any:
    """On a GPU, keep XLA from fusing what made these into every kernel that uses them."""
    return arrays if is_cpu() else jax.lax.optimization_barrier(arrays)


def materialize_on_cpu(arrays: Any) -> Any:
    """On a CPU, end XLA's fused loop here, so that `arrays` are computed once and stored.

    XLA would recompute them for every entry that reads them, and a long fused loop stalls on the
    latency of its own operations. A GPU hides both costs, and pays for each further kernel.
    """
    return jax.lax.optimization_barrier(arrays) if is_cpu() else arrays


def allocate_aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """`np.empty` that `jax.device_put` takes over. A copy would take as long as sampling does."""
    buffer = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, buffer, offset=-buffer.ctypes.data % _ALIGNMENT)


def require_float64() -> None:
    if jax.dtypes.canonicalize_dtype(float) != np.float64:
        raise ValueError(
            "nljax needs 64-bit floats, but JAX has them turned off; "
            "call jax.config.update('jax_enable_x64', True)."
        )
    if get_platform() not in ("cpu", "gpu") and not _has_float64(get_platform()):
        raise ValueError(
            f"nljax needs 64-bit floats, which this {get_platform().upper()} device lacks; "
            "set JAX_PLATFORMS=cpu to use the processor."
        )


@functools.cache
def _has_float64(platform: str) -> bool:
    """A TPU only emulates them, with fewer digits and a narrow range."""
    try:
        with jax.ensure_compile_time_eval():
            return platform != "tpu" and bool(jax.device_put(1 + 2**-52) - 1 == 2**-52)
    except RuntimeError:
        return False


def count_cores() -> int:
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    return math.ceil(min(cores, _get_cpu_quota()))


_get_cpu_quota = functools.cache(cgroup.get_cpu_quota)


def get_cache_size() -> int:
    """How many array entries to process at once."""
    return _CACHED_CELLS if is_cpu() else _get_accelerator_bytes() // _GPU_BYTES_PER_CELL


def choose_chunk_width(cells: int) -> int:
    """How many runs to work on at once when each holds `cells` numbers: a power of two.

    A CPU's chunk stays in cache, unless that leaves too few lanes to vectorize. A GPU's is as wide
    as its memory allows, to spread the cost of launching each kernel.
    """
    if is_cpu():
        width = max(min(_CACHED_CELLS // cells, 512), min(_MAX_CHUNK_CELLS // cells, 128))
    else:
        width = min(get_cache_size() // cells, 2**20)
    return floor_power_of_two(width)


def choose_gpu_width(runs: int, width: int) -> int:
    """The width of a GPU's chunks for so many runs: a power of four, to keep the sizes few.

    At most a quarter of the lanes are idle, except for batches too small to fill the device.
    """
    lanes = min(_MIN_GPU_LANES, width)
    while 4 * lanes <= min(runs // 4, width):
        lanes *= 4
    return width if runs >= 4 * width else lanes


def floor_power_of_two(limit: int) -> int:
    """The largest power of two that does not exceed `limit`, or 1."""
    return 1 << max(limit, 1).bit_length() - 1


def require_memory(request: str, numbers: int | float, hint: str, *, host: bool = False) -> None:
    """Reject `request` if `numbers` 64-bit values exceed the free memory of the device or host."""
    needed = 8 * numbers
    if needed < _MIN_CHECKED_BYTES:
        return
    limit, location = get_free_bytes(host)
    if needed > limit:
        raise ValueError(
            f"{request} would take about {needed / 1e9:,.1f} GB of memory, and the limit is the "
            f"{limit / 1e9:,.1f} GB free {location}; {hint}."
        )


def get_free_bytes(host: bool = False) -> tuple[int | float, str]:
    """The free bytes on the device or host, and its description for error messages."""
    if host or is_cpu():
        job = cgroup.get_free_bytes(), "in this container or batch job"
        return min((psutil.virtual_memory().available, "on this machine"), job)
    in_use = get_memory_statistics().get("bytes_in_use", 0)
    return _get_accelerator_bytes() - in_use, f"for JAX on {get_device().device_kind}"


def get_memory_statistics() -> dict[str, int]:
    return get_device().memory_stats() or {}


def _get_accelerator_bytes() -> int:
    """All that JAX may use. Allocators that keep no statistics are taken to have an 8 GB card's."""
    return get_memory_statistics().get("bytes_limit", 6 * 10**9)
