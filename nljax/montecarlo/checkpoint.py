"""A job's partial summaries in an SQLite file, which makes each save atomic."""

import errno
import json
import os
import sqlite3
import tempfile
import time
import zlib
from collections.abc import Generator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jaxtyping import Int

from nljax.hints import format_hint
from nljax.montecarlo.job import Identity, Job
from nljax.montecarlo.partial_summaries import PartialSummary
from nljax.montecarlo.provenance import Provenance
from nljax.montecarlo.summary import Summary

FORMAT_VERSION = 4
"""Version 3 has no table `parts`. Versions 1 and 2 hold only studies, with another encoding of
partial summaries, and version 1 records no provenance."""

_PACKING_VERSION = 3
"""The first format version that encodes partial summaries with `Summary.to_bytes`."""

PART_BYTES = 2**26
"""SQLite rejects a blob over 10⁹ bytes, so a row of `pieces` continues in the table `parts`."""

_DEFAULT_CONFIG = {
    "jax_cpu_flush_subnormals": True,
    "jax_default_matmul_precision": None,
    "jax_default_prng_impl": "threefry2x32",
    "jax_random_seed_offset": 0,
    "jax_threefry_partitionable": True,
}
"""The options that change results without changing a jaxpr."""

SAVE_SECONDS = 2.0

_APPLICATION_ID = int.from_bytes(b"nljx")
_SCHEMA = (
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT_VERSION}",
    "CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT)",
    "CREATE TABLE pieces (point INT, start INT, stop INT, entries BLOB)",
    "CREATE UNIQUE INDEX by_point ON pieces (point, stop)",
)
_CREATE_PARTS = """CREATE TABLE IF NOT EXISTS parts (
    point INT, stop INT, offset INT, entries BLOB, PRIMARY KEY (point, stop, offset)
)"""


class JobMismatchError(ValueError):
    """The checkpoint is valid, but this job cannot resume from it."""

    def __init__(self, cause: str, hint: str) -> None:
        super().__init__(f"{cause}; {hint}, or name another checkpoint.")
        self.cause, self.hint = cause, hint


@contextmanager
def open_checkpoint(
    path: str | os.PathLike[str], job: Job, identity: Identity
) -> Generator["Checkpoint"]:
    """Create the file, or check that it matches `job`. It is flushed on exit, also on an error."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if _lacks_locks(Path(path).parent):
        hint = format_hint(library="name a checkpoint", command="give --checkpoints a directory")
        raise OSError(
            f"{path} is on a file system without locks, such as Lustre or some NFS, so it could be "
            f"corrupted; {hint} on a local disk."
        )
    try:
        # Made absolute, since SQLite keeps a file called ":memory:" in memory.
        with closing(sqlite3.connect(Path(path).absolute(), timeout=1)) as database:
            checkpoint = Checkpoint(path, database, job, identity)
            try:
                yield checkpoint
            finally:
                checkpoint.flush_partials()
    except (sqlite3.DatabaseError, zlib.error) as error:
        raise _translate_error(path, error) from None


def _lacks_locks(directory: Path) -> bool:
    """SQLite would report missing lock support as a disk failure or as another study's lock."""
    if not hasattr(os, "lockf"):
        return False
    try:
        with tempfile.TemporaryFile(dir=directory) as file:
            os.lockf(file.fileno(), os.F_TLOCK, 0)
    except OSError as error:
        return error.errno in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
    return False


def is_checkpoint(path: Path) -> bool:
    """Check the application ID, which SQLite stores in bytes 68 to 71."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(72)[68:] == _APPLICATION_ID.to_bytes(4)


class Checkpoint:
    def __init__(
        self, path: Any, database: sqlite3.Connection, job: Job, identity: Identity
    ) -> None:
        self.path, self._database, self._job, self._identity = path, database, job, identity
        self._unsaved: dict[int, list[PartialSummary]] = {}
        self._saved_at, self._current = time.monotonic(), Provenance.from_job(job, identity)
        values = {**identity.settings, "JAX's configuration": _get_changed_config()}
        settings = {name: json.dumps(x, default=_to_json_value) for name, x in values.items()}
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        with database:
            database.execute("BEGIN EXCLUSIVE")
            if not self._query_scalar("SELECT count(*) FROM sqlite_master"):
                for statement in (*_SCHEMA, _CREATE_PARTS):
                    database.execute(statement)
                database.executemany("INSERT INTO settings VALUES (?, ?)", settings.items())
            self._version = self._check_format()
            for name, value in settings.items():
                stored = json.loads(self._read_setting(name, "null"))
                if stored and (upgrade := (identity.upgrade_settings or {}).get(name)):
                    stored = upgrade(stored)
                if json.dumps(stored) != value:
                    raise self._make_mismatch_error(f"belongs to a study that differs in {name}")
            stored_runs = self._query_scalar("SELECT ifnull(max(stop), 0) FROM pieces")
            stored = Provenance(**self.read_metadata("made by")) if stored_runs else self._current
        self.provenance, self.outdated_reason = stored, self._current.describe_changes(stored)
        """Why the current code's results may differ. Unless it is empty, the file is read-only."""
        if self._current.is_other_program(stored):
            raise self._make_mismatch_error("was made by a function that computes something else")
        if self.outdated_reason and stored_runs != job.runs.stop:
            cause = f"{path} is from {self.outdated_reason}, so no runs can be added"
            raise JobMismatchError(cause, f"ask for the {stored_runs:,} that it holds")
        if stored_runs > job.runs.stop:
            cause = f"{path} already holds {stored_runs:,} runs"
            raise JobMismatchError(cause, "ask for that many or more")
        # An optimized job recomputes the few unoptimized runs, so that it rounds like a new job.
        self._is_discarded = stored.plain and not job.unoptimized and stored_runs < job.runs.stop

    def get_completed_runs(self, block_sizes: Int[np.ndarray, " P"]) -> Int[np.ndarray, " P"]:
        """For each point. A last, short block is recomputed if runs are added, as in a new job."""
        completed = np.zeros(self._job.point_count, int)
        if self._is_discarded:
            return completed
        for point, stop in self._database.execute("SELECT point, stop FROM pieces ORDER BY 1, 2"):
            if stop == self._job.runs.stop or stop % block_sizes[point] == 0:
                completed[point] = stop
        return completed

    def load_partials(self, point: int, runs: int) -> list[PartialSummary]:
        query = "SELECT start, stop, entries FROM pieces WHERE point = ? AND stop <= ? ORDER BY 1"
        return [
            PartialSummary(point, start, stop, self._read_summary(point, stop, blob))
            for start, stop, blob in self._database.execute(query, (point, runs))
        ]

    def _read_summary(self, point: int, stop: int, blob: bytes) -> Summary:
        if self._version == FORMAT_VERSION:
            query = "SELECT entries FROM parts WHERE point = ? AND stop = ? ORDER BY offset"
            blob += b"".join(part for (part,) in self._database.execute(query, (point, stop)))
        return self._decode_summary(blob)

    def update_partials(self, partials: list[PartialSummary]) -> None:
        """Replace the partial summaries of one point. They are written at the next flush."""
        self._unsaved[partials[0].point] = partials
        if time.monotonic() - self._saved_at > SAVE_SECONDS:
            self.flush_partials()

    def flush_partials(self) -> None:
        if not self._unsaved:
            return
        with self._database as database:
            provenance = json.dumps(self._current._asdict())
            database.execute("REPLACE INTO settings VALUES ('made by', ?)", [provenance])
            if self._version != FORMAT_VERSION:
                database.execute(_CREATE_PARTS)
                database.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            if self._is_discarded:
                database.execute("DELETE FROM pieces")
                database.execute("DELETE FROM parts")
            if self._version < _PACKING_VERSION:
                database.create_function("upgrade", 1, lambda x: self._decode_summary(x).to_bytes())
                database.execute("UPDATE pieces SET entries = upgrade(entries)")
            for point, partials in self._unsaved.items():
                self._replace_partials(point, partials)
        self._unsaved, self._saved_at = {}, time.monotonic()
        self._version, self._is_discarded = FORMAT_VERSION, False

    def _replace_partials(self, point: int, partials: list[PartialSummary]) -> None:
        """Rows that are already stored are not rewritten, as they may hold many kept runs."""
        database, by_range = self._database, {(x.start, x.stop): x for x in partials}
        stored = set(database.execute("SELECT start, stop FROM pieces WHERE point = ?", [point]))
        for _, stop in stored - by_range.keys():
            for table in ("pieces", "parts"):
                database.execute(f"DELETE FROM {table} WHERE point = ? AND stop = ?", (point, stop))
        for start, stop in sorted(by_range.keys() - stored):
            packed = memoryview(by_range[start, stop].summary.to_bytes())
            row = point, start, stop, packed[:PART_BYTES]
            database.execute("INSERT INTO pieces VALUES (?, ?, ?, ?)", row)
            for offset in range(PART_BYTES, len(packed), PART_BYTES):
                row = point, stop, offset, packed[offset : offset + PART_BYTES]
                database.execute("INSERT INTO parts VALUES (?, ?, ?, ?)", row)

    def write_metadata(self, name: str, value: dict[str, Any]) -> None:
        """Store the caller's metadata under `name` in the table `settings`."""
        with self._database as database:
            database.execute("REPLACE INTO settings VALUES (?, ?)", (name, json.dumps(value)))

    def read_metadata(self, name: str) -> dict[str, Any]:
        return json.loads(self._read_setting(name, "{}"))

    def _check_format(self) -> int:
        if self._query_scalar("PRAGMA application_id") != _APPLICATION_ID:
            raise sqlite3.DatabaseError("it is another program's database")
        if not 1 <= (version := self._query_scalar("PRAGMA user_version")) <= FORMAT_VERSION:
            raise ValueError(f"{self.path} is a checkpoint of format {version}; upgrade nljax.")
        return version

    def _decode_summary(self, packed: bytes) -> Summary:
        decode_legacy, is_legacy = self._identity.decode_legacy, self._version < _PACKING_VERSION
        return decode_legacy(packed) if decode_legacy and is_legacy else Summary.from_bytes(packed)

    def _read_setting(self, name: str, default: str) -> str:
        query = "SELECT ifnull(max(value), ?) FROM settings WHERE name = ?"
        return self._query_scalar(query, default, name)

    def _query_scalar(self, query: str, *parameters: str) -> Any:
        return self._database.execute(query, parameters).fetchone()[0]

    def _make_mismatch_error(self, cause: str) -> JobMismatchError:
        return JobMismatchError(f"{self.path} {cause}", "undo that change")


def _get_changed_config() -> dict[str, Any] | None:
    """None under the defaults, as in checkpoints that record no configuration."""
    values = {name: jax.config.values.get(name, x) for name, x in _DEFAULT_CONFIG.items()}
    return {name: x for name, x in values.items() if x != _DEFAULT_CONFIG[name]} or None


def _to_json_value(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__


def _translate_error(path: Any, error: Exception) -> Exception:
    if getattr(error, "sqlite_errorname", None) == "SQLITE_BUSY":
        return OSError(f"{path} is in use by another study; wait for that one, or stop it.")
    if isinstance(error, sqlite3.OperationalError | sqlite3.DataError):
        return OSError(
            f"{path} cannot be written ({error}). What it holds is safe; free disk space or grant "
            "write permission, and run the study again to resume."
        )
    return ValueError(
        f"{path} is not a valid nljax checkpoint ({error}); move it, or name another checkpoint."
    )
