"""Console output, file output and error reporting for all commands."""

import codecs
import io
import sys
from collections.abc import Generator, Iterable
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from nljax.escaping import escape_controls, escape_formula, escape_multiline
from nljax.hints import use_cli_hints
from nljax.storage import write_atomically

SUFFIXES = (".nc", ".csv", ".png")
_REDIRECTED_WIDTH = 1000
_TO_ASCII = {"γ": "gamma", "ε": "epsilon", "ρ": "rho", "±": "+/-", "−": "-", "≤": "<=", "×": "x"}

OutputDirectory = Annotated[Path, typer.Option(help="The output directory.", metavar="DIR")]
DecimalMark = Annotated[str | None, typer.Option(help="The decimal mark, if it is ambiguous.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace earlier results in DIR.")]


def install_encoding_fallback() -> None:
    """Transliterate characters that stdout or stderr cannot encode, as in a pipe on Windows."""

    def transliterate_span(error: Any) -> tuple[str, int]:
        span = error.object[error.start : error.end]
        return "".join(_TO_ASCII.get(char, ascii(char)[1:-1]) for char in span), error.end

    codecs.register_error("transliterate", transliterate_span)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="transliterate")


@contextmanager
def report_errors() -> Generator[None]:
    """Print a ValueError or OSError without a traceback, and exit with status 1."""
    try:
        with use_cli_hints():
            yield
    except (ValueError, OSError) as error:
        message = str(error)
        if isinstance(error, OSError) and error.filename:
            message = f"{error.filename}: {error.strerror}."
        print_text(f"Error: {message}", err=True)
        raise typer.Exit(1) from None


def prepare_directory(directory: Path, file_names: Iterable[str], overwrite: bool) -> None:
    """Create `directory`. Unless `overwrite` is set, raise if any of `file_names` exists in it."""
    for path in (directory / name for name in file_names):
        if path.exists() and not overwrite:
            raise ValueError(f"{path} exists already; choose another --out, or add --overwrite.")
    directory.mkdir(parents=True, exist_ok=True)


def write_output(content: Any, path: Path) -> None:
    write_atomically(path, encode_output(content, path.suffix))


def encode_output(content: Any, suffix: str) -> bytes:
    """Encode a Dataset as .nc, a DataFrame as .csv or a Figure as .png."""
    if suffix == ".nc":
        return bytes(content.to_netcdf(engine="h5netcdf"))
    if suffix == ".csv":
        return encode_csv(content)
    content.savefig(buffer := io.BytesIO())
    return buffer.getvalue()


def encode_csv(frame: Any) -> bytes:
    """Encode a DataFrame and its index as UTF-8, with no cell that a spreadsheet would evaluate."""
    table = frame.reset_index(allow_duplicates=True)
    table = table.apply(lambda x: x.map(escape_formula) if x.dtype.kind == "O" else x)
    text = table.rename(columns=escape_formula).to_csv(index=False)
    # Excel reads UTF-8 only after a byte order mark, which ASCII does not need.
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")


def print_text(text: str, *, err: bool = False) -> None:
    """Print `text` with every control character escaped, except newlines."""
    typer.echo(escape_multiline(text), err=err)


def print_table(title: str, header: Iterable[str], rows: Iterable[Iterable[str]]) -> None:
    columns = (Column(escape_controls(name), justify="right", overflow="fold") for name in header)
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in rows:
        table.add_row(*map(escape_controls, row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:  # Do not wrap cells in a file or a pipe.
        console.width = _REDIRECTED_WIDTH
    console.print(escape_multiline(title), style="bold")
    console.print(table)
