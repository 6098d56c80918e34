"""Compiled code, and other costly results, kept in memory and between processes.

JAX's persistent cache is looked up only after tracing and lowering, which take a third as long as
compiling. It never repairs a truncated entry, and in memory JAX keeps all code for good.
"""

import collections
import contextlib
import functools
import hashlib
import os
import pickle
import threading
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import equinox
import jax
import jaxlib
import numpy as np
import optax
import platformdirs
from jax.experimental import serialize_executable

from nljax._backend.device import get_device, is_cpu
from nljax._backend.jax_internals import get_config, get_device_fingerprint
from nljax.storage import write_atomically

MAX_BYTES = 2**29
"""On disk: about a thousand programs."""

_MIN_ENTRY_BYTES = 2**17
"""A small file counts as this much, which bounds their number too."""

_MAX_LOADED_BYTES = 2**25
"""Of serialized code. Loaded, it holds under a third of the 65,530 memory maps Linux allows."""

_MAX_MEMOIZED = 1024


class CacheKey(NamedTuple):
    """Equal keys stand for equal results."""

    text: str
    is_persistent: bool = True
    """Whether that holds for other processes too."""


class LruCache:
    """Beyond a total weight, the least recently used values are dropped."""

    def __init__(self, max_weight: int) -> None:
        self.entries: collections.OrderedDict[Any, tuple[Any, int]] = collections.OrderedDict()
        self._max_weight, self._lock = max_weight, threading.Lock()
        self._key_locks: dict[Any, threading.Lock] = {}

    def get(self, key: Any, create: Callable[[], tuple[Any, int]]) -> Any:
        """`create` gives a value and its weight. Threads wait for each other only on equal keys."""
        with self._lock:
            if key in self.entries:
                self.entries.move_to_end(key)
                return self.entries[key][0]
            key_lock = self._key_locks.setdefault(key, threading.Lock())
        with key_lock:
            entry = self.entries.get(key) or create()
            with self._lock:
                self.entries[key] = entry
                self._key_locks.pop(key, None)
                weight = sum(weight for _, weight in self.entries.values())
                while weight > self._max_weight and len(self.entries) > 1:
                    weight -= self.entries.popitem(last=False)[1][1]
        return entry[0]

    def clear(self) -> None:
        with self._lock:
            self.entries.clear()


executables, _memoized = LruCache(_MAX_LOADED_BYTES), LruCache(_MAX_MEMOIZED)


def get_context() -> tuple[Any, ...]:
    """What compiled code depends on, besides a function and its arguments."""
    return get_device(), is_cpu(), get_config(), jax.config.values["jax_default_prng_impl"]


def get_executable(
    key: CacheKey, lower: Callable[[], jax.stages.Lowered], options: Mapping[str, Any]
) -> jax.stages.Compiled:
    """For the current device, compiled only if no process has done so yet."""
    full_key = key.text, tuple(options.items()), get_context()

    def load_or_compile() -> tuple[jax.stages.Compiled, int]:
        path, device = _get_path(full_key) if key.is_persistent else None, get_device()
        if stored := _read_entry(path):
            if b"lapack_" in stored[0]:
                _load_lapack()
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # It is compiled again.
                target = {"backend": device.client, "execution_devices": [device]}
                return serialize_executable.deserialize_and_load(*stored, **target), len(stored[0])
        with jax.default_device(device):
            executable = lower().compile(dict(options))
        if not key.is_persistent:  # A callback cannot be serialized.
            return executable, _MAX_LOADED_BYTES // 32
        _write_entry(path, stored := serialize_executable.serialize(executable))
        _evict_entries(path)
        return executable, len(stored[0])

    return executables.get(full_key, load_or_compile)


@functools.cache
def _load_lapack() -> None:
    """JAX does so only when it lowers a call of it. Stored code would crash the process before."""
    jax.jit(jax.numpy.linalg.cholesky).lower(np.eye(2))


def memoize_on_disk(key: CacheKey | None, compute: Callable[[], Any]) -> Any:
    """A small result that can be pickled. Without a `key` it is computed every time."""

    def load_or_compute() -> tuple[Any, int]:
        if not (stored := _read_entry(path := _get_path(full_key))):
            _write_entry(path, stored := (compute(),))
        return stored[0], 1

    full_key = key, get_context()
    return _memoized.get(full_key, load_or_compute) if key else compute()


def get_directory() -> Path | None:
    """None if the user has turned the cache off, or has set up JAX's persistent cache."""
    config: Any = jax.config
    setting = os.environ.get("NLJAX_CACHE", "")
    if (
        setting == "0"
        or config.jax_compilation_cache_dir
        or not config.jax_enable_compilation_cache
    ):
        return None
    return Path(platformdirs.user_cache_dir("nljax") if setting in ("", "1") else setting)


def _get_path(key: tuple[Any, ...]) -> Path | None:
    if (directory := get_directory()) is None:
        return None
    text = repr((key, _describe_toolchain(get_device())))
    return directory / f"{hashlib.sha256(text.encode()).hexdigest()}.nljax"


@functools.cache
def _describe_toolchain(device: Any) -> tuple[Any, ...]:
    """All else that decides the code. Different processors may share a home directory."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return (
        hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest(),
        [library.__version__ for library in (jax, jaxlib, np, equinox, optax)],
        get_device_fingerprint(device),
        (device.device_kind, device.client.platform_version),
        np.show_config(mode="dicts")["SIMD Extensions"],  # pyright: ignore[reportTypedDictNotRequiredAccess]
        os.environ.get("XLA_FLAGS"),
    )


def _read_entry(path: Path | None) -> Any:
    """None if there is no such entry, or zlib's checksum shows that it is damaged."""
    if path is None:
        return None
    try:
        stored = pickle.loads(zlib.decompress(path.read_bytes()))
    except (OSError, zlib.error):
        return None
    with contextlib.suppress(OSError):
        path.touch()
    return stored


def _write_entry(path: Path | None, stored: Any) -> None:
    """A full disk or a read-only home only makes the next process slower."""
    if path is not None:
        with contextlib.suppress(OSError):
            # Entries are code, so nobody else may put any there.
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(path, zlib.compress(pickle.dumps(stored), 1))


def _evict_entries(newest: Path | None) -> None:
    """Delete the least recently used entries, as other processes may be doing too."""
    if newest is None:
        return
    with contextlib.suppress(OSError):
        entries = [(path.stat(), path) for path in newest.parent.glob("*.nljax")]
        free_bytes = MAX_BYTES
        for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
            if (free_bytes := free_bytes - max(status.st_size, _MIN_ENTRY_BYTES)) < 0:
                path.unlink(missing_ok=True)
