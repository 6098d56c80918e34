"""A thread pool whose tasks see the caller's JAX configuration, which is thread-local."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax

from nljax._backend.device import get_device
from nljax._backend.jax_internals import get_config, use_config


class ThreadPool(ThreadPoolExecutor):
    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        config, device = get_config(), get_device()

        def run_task() -> Any:
            with use_config(config), jax.default_device(device):
                return function(*args, **kwargs)

        return super().submit(run_task)
