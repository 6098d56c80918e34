"""Format the hint in an error message for either the Python API or the CLI."""

import contextvars
from collections.abc import Generator
from contextlib import contextmanager

_is_cli = contextvars.ContextVar("is_cli", default=False)


@contextmanager
def use_cli_hints() -> Generator[None]:
    token = _is_cli.set(True)
    try:
        yield
    finally:
        _is_cli.reset(token)


def format_hint(*, library: str, command: str) -> str:
    return command if _is_cli.get() else library


def format_option(name: str) -> str:
    """`gamma_bounds` in the Python API, `--gamma-bounds` in the CLI."""
    return format_hint(library=name, command="--" + name.replace("_", "-"))
