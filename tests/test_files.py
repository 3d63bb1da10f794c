"""Writing the files that users keep."""

import os
import resource
import signal
import stat

import pytest

from rlsched import Error
from rlsched.files import read_versioned, sole_writer, write_versioned, write_whole

KIND = "rlsched kernel"


def test_the_bytes_are_synced_before_the_name_and_the_folder_after(tmp_path, monkeypatch):
    path, synced = tmp_path / "file", []

    def fsync(descriptor):
        status = os.fstat(descriptor)
        synced.append(("folder" if stat.S_ISDIR(status.st_mode) else status.st_size, path.exists()))

    monkeypatch.setattr(os, "fsync", fsync)
    write_whole(path, b"whole")
    assert synced == [(5, False), ("folder", True)]


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_a_replaced_file_keeps_its_mode_and_its_link(tmp_path, mode):
    (path := tmp_path / ("x" * 255)).write_bytes(b"old")
    path.chmod(mode)
    (link := tmp_path / "link").symlink_to(path)
    write_whole(link, b"new")
    assert (path.read_bytes(), stat.S_IMODE(path.stat().st_mode), link.is_symlink()) == (b"new", mode, True)


def test_a_write_that_fails_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10, limits[1]))
    try:
        with pytest.raises(Error, match="too large"):
            write_whole(path, b"x" * 100)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("file", b"old")]


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    for write in (lambda: write_whole(pipe, b"x"), lambda: write_versioned(pipe, KIND, 1, {})):
        with pytest.raises(Error, match="another name"):
            write()
    assert pipe.is_fifo()


@pytest.mark.parametrize("old", [b"notes", b"SQLite format 3\0", b'{"format": "rlsched training run"}', b'{"a": 1}'])
def test_a_file_of_another_kind_is_not_overwritten(tmp_path, old):
    (path := tmp_path / "file").write_bytes(old)
    with pytest.raises(Error, match=f"is not an {KIND}"):
        write_versioned(path, KIND, 1, {})
    assert path.read_bytes() == old


@pytest.mark.parametrize("old", [b"", b'{"format": "rlsched kernel", "vers', b'{\r\n  "format": "rlsched kernel"}'])
def test_an_empty_file_or_one_of_the_same_kind_is_overwritten(tmp_path, old):
    (path := tmp_path / "file").write_bytes(old)
    write_versioned(path, KIND, 1, {"a": 2})
    assert read_versioned(path, KIND, 1)["a"] == 2


def test_a_folder_has_one_writer_at_a_time(tmp_path):
    for _ in range(2):
        with (
            sole_writer(tmp_path / "out"),
            pytest.raises(Error, match="another command"),
            sole_writer(tmp_path / "out"),
        ):
            pass
