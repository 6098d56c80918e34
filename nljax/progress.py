"""A progress bar that only long jobs show."""

import functools
import threading
from collections.abc import Callable, Generator
from contextlib import contextmanager
from importlib.util import find_spec

from rich.console import Console
from rich.progress import Progress

DELAY_SECONDS = 2.0


@contextmanager
def show_progress(
    label: str, total: int | None, enabled: bool = True
) -> Generator[Callable[[int], None]]:
    """Yield a callback that advances the bar. The bar is indeterminate if `total` is None."""
    bar = Progress(console=Console(stderr=True), transient=True)
    task, timer = bar.add_task(label, total=total), threading.Timer(DELAY_SECONDS, bar.start)
    # In a notebook, rich needs ipywidgets, and would otherwise print a warning in place of the bar.
    if enabled and (find_spec("ipywidgets") if bar.console.is_jupyter else bar.console.is_terminal):
        timer.start()
    try:
        yield functools.partial(bar.advance, task)
    finally:
        timer.cancel()
        if timer.is_alive():
            timer.join()
        bar.live.stop()
