import errno
from unittest.mock import Mock

import pytest

from nljax.storage import write_atomically


def test_a_full_disk_leaves_the_existing_file_and_no_temporary_file(tmp_path, monkeypatch):
    write_atomically(path := tmp_path / "result", b"earlier")
    monkeypatch.setattr("os.fsync", Mock(side_effect=OSError(errno.ENOSPC, "No space left")))
    with pytest.raises(OSError, match=r"No space left: .*result'"):
        write_atomically(path, b"later")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"earlier"]


def test_replacing_a_file_keeps_its_permissions_and_follows_a_link(tmp_path):
    write_atomically(secret := tmp_path / "secret", b"earlier")
    secret.chmod(0o640)
    (link := tmp_path / "roster.csv").symlink_to(secret)
    write_atomically(link, b"later")
    assert link.is_symlink()
    assert (secret.read_bytes(), secret.stat().st_mode & 0o777) == (b"later", 0o640)


def test_two_writers_do_not_share_a_temporary_name(tmp_path, monkeypatch):
    def write_concurrently(_):
        monkeypatch.undo()
        write_atomically(tmp_path / "result", b"the other's, and longer")

    monkeypatch.setattr("os.fsync", write_concurrently)
    write_atomically(tmp_path / "result", b"mine")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"mine"]
