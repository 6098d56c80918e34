"""Starts the `nljax` command, so that Ctrl-C stops it cleanly at any moment.

It is outside the package, since SIGINT may also arrive in the second that `import nljax` takes.
"""

import gc
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable

_SIGINT_EXIT_CODE = 130

_GC_THRESHOLD = 200_000
"""A hundred times Python's default, which still bounds the garbage to tens of megabytes."""

_GRACE_SECONDS = 1.5
"""Time to save a checkpoint and restore the terminal. An interrupted save changes no file."""


def main() -> None:
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:  # As for a script's background job.
        return _import_app()()
    signal.signal(signal.SIGINT, lambda *_: os._exit(_SIGINT_EXIT_CODE))  # Nothing to save yet.
    app = _import_app()
    interrupted = _install_sigint_handler()
    # JAX's callback for the garbage collector swallows a KeyboardInterrupt, and prints it.
    sys.unraisablehook = lambda error: (
        None if interrupted.is_set() else sys.__unraisablehook__(error)
    )
    try:
        app()
    finally:
        # A library may have wrapped the KeyboardInterrupt, and a thread may still be compiling.
        if interrupted.is_set():
            sys.stdout.flush()
            os._exit(_SIGINT_EXIT_CODE)


def _import_app() -> Callable[[], None]:
    """Imports and traces make little garbage, yet collection takes a tenth of a short command."""
    gc.set_threshold(_GC_THRESHOLD)
    from nljax.cli import app

    gc.freeze()
    return app


def _install_sigint_handler() -> threading.Event:
    """Python runs no handler while XLA compiles, but it does write to the wakeup socket."""
    interrupted, (reader, writer) = threading.Event(), socket.socketpair()

    def handle_sigint(*_: object) -> None:
        interrupted.set()
        raise KeyboardInterrupt

    def exit_after_grace_period() -> None:
        with reader, writer:
            while reader.recv(1)[0] != signal.SIGINT:
                pass
            time.sleep(_GRACE_SECONDS)
            os._exit(_SIGINT_EXIT_CODE)

    writer.setblocking(False)
    signal.set_wakeup_fd(writer.fileno())
    signal.signal(signal.SIGINT, handle_sigint)
    threading.Thread(target=exit_after_grace_period, daemon=True).start()
    return interrupted
