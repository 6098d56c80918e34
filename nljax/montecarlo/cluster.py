"""Run tasks on a user's executor, whose workers may differ from the caller, fail or be lost."""

import functools
import os
import pickle
import socket
import time
import uuid
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from typing import Any, NamedTuple

import cloudpickle

from nljax._backend.device import get_device, list_devices
from nljax._backend.jax_internals import Config, get_config, use_config
from nljax.montecarlo.block import BlockRunner
from nljax.montecarlo.job import Job
from nljax.montecarlo.lanes import Workload
from nljax.montecarlo.trial import Program
from nljax.montecarlo.workers import (
    TASKS_PER_WORKER,
    Hardware,
    Pool,
    Task,
    TaskResult,
    get_versions,
    run_task,
)

TASK_SECONDS = 2.0
"""The target duration of a task, at which the scheduler's overhead is well under 1%."""

TIMEOUT_SECONDS = 120.0
"""Twice the longest compilation. A task that takes longer is resubmitted."""

_POLL_SECONDS = 0.5
"""Dask does not notify futures when it loses its scheduler, so the client's status is polled."""

_DEFAULT_WORKERS, _MAX_FAILURES = 1024, 3


class _Payload(NamedTuple):
    """A serialized trial. Only workers load it, so the scheduler needs none of its modules."""

    job_id: str
    """Unique to each job, so that a worker traces the trial again."""
    trial: bytes
    """The pickled trial and the caller's JAX configuration."""
    digest: str
    device: str
    """The device kind on which `digest` was computed."""
    versions: tuple[tuple[str, str], ...]


class _RetryingCall:
    """A future-like call that is resubmitted if it fails or times out."""

    def __init__(self, executor: Executor, function: Callable[..., Any], *arguments: Any) -> None:
        # As arguments, Dask would take tuples apart in search of its own objects.
        self._executor, self._call = executor, functools.partial(function, *arguments)
        self._attempts: set[Future] = {self._submit_attempt()}

    def _submit_attempt(self) -> Future:
        _require_connection(self._executor)
        return self._executor.submit(self._call)

    def _wait_for_any(self, timeout: float) -> set[Future]:
        deadline = time.monotonic() + timeout
        while True:
            # `wait` would miss a future that was cancelled by anyone but its executor.
            wait(self._attempts, min(timeout, _POLL_SECONDS), FIRST_COMPLETED)
            if finished := {future for future in self._attempts if future.done()}:
                return finished
            _require_connection(self._executor)
            if time.monotonic() > deadline:
                return finished

    def result(self) -> Any:
        """The first attempt to succeed, as all are equal. The timeout doubles, for slow tasks."""
        failures, timeout = 0, TIMEOUT_SECONDS
        while True:
            finished = self._wait_for_any(timeout)
            self._attempts -= finished
            for future in finished:
                has_failed = future.cancelled() or future.exception() is not None
                failures += has_failed
                if not has_failed or failures >= _MAX_FAILURES:
                    self.cancel()
                    return _get_result(future)
            timeout *= 1 if finished else 2
            self._attempts.add(self._submit_attempt())

    def cancel(self) -> None:
        for future in self._attempts:
            future.cancel()


def _require_connection(executor: Executor) -> None:
    status = getattr(getattr(executor, "_client", None), "status", "running")
    if status in ("connecting", "closing", "closed"):
        raise ConnectionError(
            "The connection to the Dask scheduler was lost. A checkpoint keeps the finished runs; "
            "restart the cluster, and run the study again."
        )


def _get_result(future: Future) -> Any:
    try:
        return future.result()
    except ModuleNotFoundError as error:
        problem = "an older nljax" if str(error.name).startswith("nljax.") else f"no {error.name}"
        raise ValueError(f"A worker has {problem}; install the same on every machine.") from None


def create_remote_pool(job: Job, workers: int | None, client: Any) -> Pool:
    """Blocks are sized for the workers' device, which need not be the caller's."""
    executor = _check_executor(client)
    job_id, device, config = uuid.uuid4().hex, get_device().device_kind, get_config()
    required = tuple((name, get_versions()[name]) for name in ("nljax", "jax"))

    def serialize_program(program: Program) -> _Payload:
        trial = cloudpickle.dumps((program.trial, config))
        return _Payload(job_id, trial, program.analysis.digest, device, required)

    try:
        payloads = list(map(serialize_program, job.programs))
    except (pickle.PicklingError, TypeError) as error:
        raise ValueError(
            f"Your functions cannot be sent to workers ({error}); define them in a module."
        ) from None
    hardware = _RetryingCall(executor, _inspect_hardware, payloads, job.get_workloads()).result()

    def submit_task(task: Task) -> _RetryingCall:
        task_payloads = {run_range.kind: payloads[run_range.kind] for run_range in task.ranges}
        return _RetryingCall(executor, _run_remote_task, task_payloads, task)

    max_pending = TASKS_PER_WORKER * (workers or _DEFAULT_WORKERS)
    return Pool(submit_task, hardware, max_pending, TASK_SECONDS)


def _check_executor(client: Any) -> Executor:
    executor = client.get_executor(pure=False) if hasattr(client, "get_executor") else client
    if not isinstance(executor, Executor):
        raise ValueError(
            f"executor must be a Dask Client or a concurrent.futures.Executor, not {client!r:.60}."
        )
    if (context := getattr(executor, "_mp_context", None)) and context.get_start_method() == "fork":
        raise ValueError(
            "JAX hangs in forked processes; give the ProcessPoolExecutor "
            "mp_context=multiprocessing.get_context('spawn')."
        )
    return executor


def _inspect_hardware(payloads: list[_Payload], workloads: list[Workload]) -> Hardware:
    return Hardware.inspect_local([_load_payload(x)[0].program for x in payloads], workloads)


def _run_remote_task(payloads: dict[int, _Payload], task: Task) -> TaskResult:
    _, config = _load_payload(payloads[task.ranges[0].kind])
    with use_config(config):
        return run_task(lambda kind: _load_payload(payloads[kind])[0], task, list_devices())


@functools.lru_cache(maxsize=64)
def _load_payload(payload: _Payload) -> tuple[BlockRunner, Config]:
    """Each worker validates its versions and its trace, since workers may join at any time."""
    for name, expected in payload.versions:
        if (actual := get_versions()[name]) != expected:
            raise ValueError(
                f"A worker on {socket.gethostname()} (process {os.getpid()}) has {name} {actual}; "
                f"install {expected} on every machine."
            )
    trial, config = pickle.loads(payload.trial)
    with use_config(config):
        program = trial.trace_program()
    is_comparable = payload.device == get_device().device_kind and not program.analysis.is_opaque
    if is_comparable and program.analysis.digest != payload.digest:
        raise ValueError(
            "On a worker your function computes something else than here. Most likely it reads a "
            "global that has changed since its module was imported; pass that value as an argument."
        )
    return BlockRunner(program), config
