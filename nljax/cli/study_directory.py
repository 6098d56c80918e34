"""Decide which of a study's output files to keep, rewrite or delete.

The checkpoint records the digest of each output file, so that a user's edits are detected.
"""

import hashlib
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import xarray as xr

from nljax.cli.output import SUFFIXES, prepare_directory
from nljax.montecarlo.checkpoint import Checkpoint, JobMismatchError, is_checkpoint, open_checkpoint
from nljax.storage import write_atomically
from nljax.studies.experiment import Experiment
from nljax.studies.identity import build_identity

_OPTIONAL_SUFFIXES = (".intervals.png", ".estimates.png")


class StudyFiles(NamedTuple):
    stem: Path
    checkpoint: Path
    experiment: Experiment
    overwrite: bool

    @property
    def paths(self) -> list[Path]:
        is_enabled = "covered" in self.experiment.trial.measures, self.experiment.keep
        suffixes = [*SUFFIXES, *itertools.compress(_OPTIONAL_SUFFIXES, is_enabled)]
        return [self.stem.with_suffix(suffix) for suffix in suffixes]

    def find_stale_files(self) -> list[Path]:
        """Find an earlier study's files with this stem that this study would not replace."""
        existing = find_study_files(self.stem, self.checkpoint)
        return [path for path in existing if path not in (self.checkpoint, *self.paths)]

    def check_resumable(self) -> bool:
        """Return whether the checkpoint can be resumed. Raise if running would lose any data."""
        if not self.checkpoint.exists():
            prepare_directory(self.stem.parent, (path.name for path in self.paths), self.overwrite)
            return False
        self.stem.parent.mkdir(parents=True, exist_ok=True)
        try:
            with self._open_checkpoint() as checkpoint:
                self._find_outdated(checkpoint)
        except JobMismatchError as error:
            if not self.overwrite:
                raise ValueError(
                    f"{error.cause}; {error.hint}, choose another --out, or discard it with "
                    "--overwrite."
                ) from None
            return False
        return True

    def write_outdated(self, render_content: Callable[[str], bytes]) -> None:
        """Write `render_content(suffix)` to each output file that is missing or outdated."""
        with self._open_checkpoint() as checkpoint:
            for path in self._find_outdated(checkpoint):
                content = render_content("".join(path.suffixes))
                old, new = _hash_file(path), hashlib.sha256(content).hexdigest()
                checkpoint.write_metadata(
                    path.name, {"runs": self.experiment.runs, "old": old, "new": new}
                )
                write_atomically(path, content)

    def _open_checkpoint(self) -> AbstractContextManager[Checkpoint]:
        identity = build_identity(self.experiment)
        return open_checkpoint(self.checkpoint, self.experiment.job, identity)

    def _find_outdated(self, checkpoint: Checkpoint) -> list[Path]:
        """A file written for `experiment.runs` runs is up to date, even if edited since."""
        outdated = []
        for path in self.paths:
            record, digest = checkpoint.read_metadata(path.name), _hash_file(path)
            was_replaced = digest != record.get("old") or digest == record.get("new")
            if self.overwrite or digest is None:
                outdated.append(path)
            elif not (was_replaced and record.get("runs") == self.experiment.runs):
                if digest not in (record.get("old"), record.get("new")):
                    raise ValueError(
                        f"{path} differs from what this study wrote; move it, or add --overwrite, "
                        "which keeps the finished runs."
                    )
                outdated.append(path)
        return outdated


def find_study_files(stem: Path, checkpoint: Path) -> list[Path]:
    """List the files with `stem`, if a checkpoint or netCDF file shows that nljax wrote them."""
    if not is_checkpoint(checkpoint):
        try:
            with (
                stem.with_suffix(".nc").open("rb") as file,
                xr.open_dataset(file, engine="h5netcdf") as result,
            ):
                if "nljax_version" not in result.attrs:
                    return []
        except (OSError, ValueError):
            return []
    paths = map(stem.with_suffix, [*SUFFIXES, *_OPTIONAL_SUFFIXES])
    return [path for path in (*paths, checkpoint) if path.is_file()]


def _hash_file(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.exists() else None
