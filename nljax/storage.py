"""Text decoding and atomic file writes."""

import contextlib
import os
import shutil
import uuid
from pathlib import Path


def decode_text(data: bytes) -> str:
    """From UTF-8, UTF-16 or Windows-1252."""
    from bs4 import UnicodeDammit  # Importing it would slow every command that reads no text.

    return UnicodeDammit(data, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""


def write_atomically(path: Path, content: bytes) -> None:
    """A full disk or a crash leaves an existing file unchanged.

    Symlinks are followed, and existing permissions are preserved, since a roster is confidential.
    """
    try:
        if path.exists() and not path.is_file():  # A device or a pipe must not be replaced.
            path.write_bytes(content)
        else:
            _replace_file(Path(os.path.realpath(path)), content)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def _replace_file(path: Path, content: bytes) -> None:
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        # Create it with mode 0o600, since a descriptor opened now would outlive a later chmod.
        temporary.touch(0o600 if path.exists() else 0o666, exist_ok=False)
        with temporary.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            _copy_permissions(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _copy_permissions(source: Path, destination: Path) -> None:
    """Copy the mode and ACLs, and the group and owner where this user is permitted to."""
    if hasattr(os, "chown"):
        with contextlib.suppress(PermissionError):
            os.chown(destination, -1, source.stat().st_gid)
            os.chown(destination, source.stat().st_uid, -1)
    shutil.copystat(source, destination)
    os.utime(destination)
