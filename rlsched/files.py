"""Reading and writing the files that users keep."""

import contextlib
import fcntl
import json
import os
import re
import secrets
import stat
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rlsched.errors import Error


def make_folder(folder: Path) -> None:
    """Create a command's `--out` folder."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"cannot make the folder {folder}: {error.strerror}; choose another with --out") from error


@contextlib.contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Create a command's `--out` folder and lock it against other commands.

    The lock is released if the process dies.
    """
    make_folder(folder)
    with contextlib.ExitStack() as stack:
        try:
            lock = stack.enter_context(open(folder / ".lock", "ab"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(f"another command is writing to {folder}; wait for it, or choose another --out") from None
        except OSError as error:
            raise Error(f"cannot write in {folder}: {error.strerror}; choose another folder with --out") from error
        stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)  # Closing is not enough while a forked child has the file.
        yield


def write_whole(path: Path, data: bytes) -> None:
    """Write atomically: after a kill or a power cut, the file is either unchanged or complete.

    A replaced file keeps its mode and owner, and a symbolic link is followed.
    """
    real = Path(os.path.realpath(path))
    partial = real.parent / f".rlsched-{secrets.token_hex(6)}"
    try:
        old = real.stat() if os.path.lexists(real) else None
        if old and not (stat.S_ISREG(old.st_mode) and os.access(real, os.W_OK)):
            raise Error(f"cannot write {path}: it is read-only, or not a plain file; choose another name")
        try:
            # Keep the file private until it has the old mode: a process that opened it earlier could go on reading.
            with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else 0o666), "wb") as file:
                if old:
                    _copy_permissions(old, file.fileno())
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(real)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}; choose a folder that exists and has room") from error
    # Sync the folder to make the rename durable. Some file systems cannot do that.
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, folder := os.open(real.parent, os.O_RDONLY))
        os.fsync(folder)


def _copy_permissions(old: os.stat_result, descriptor: int) -> None:
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with contextlib.suppress(OSError):  # Only root may change a file's owner.
            os.fchown(descriptor, owner, group)
    os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


def check_overwrite(path: Path, kind: str, is_of_kind: Callable[[Path], bool]) -> None:
    """Refuse a path that holds anything but an empty file or an earlier `kind`, such as "rlsched kernel"."""
    try:
        if not path.exists() or (path.is_file() and (not path.stat().st_size or is_of_kind(path))):
            return
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}; choose another name") from error
    raise Error(f"cannot write {path}: it exists and is not an {kind}; move it, or choose another name")


def starts_with(pattern: str) -> Callable[[Path], bool]:
    """For `check_overwrite`: whether a regular expression matches at the start of a file."""

    def matches(path: Path) -> bool:
        with path.open("rb") as file:
            return re.match(pattern.encode(), file.read(4096), re.DOTALL) is not None

    return matches


def check_versioned_overwrite(path: Path, kind: str) -> None:
    """Refuse to overwrite anything but a JSON file of this `kind`.

    Only the start is read, so the file may be large or truncated.
    """
    check_overwrite(path, kind, starts_with(rf'\s*\{{\s*"format":\s*"{kind}"'))


def write_versioned(path: Path, kind: str, version: int, fields: Mapping[str, Any]) -> None:
    """Write what `read_versioned` reads, but never over a file of another kind."""
    check_versioned_overwrite(path, kind)
    write_whole(path, json.dumps({"format": kind, "version": version, **fields}).encode())


def read_versioned(path: Path, kind: str, newest: int) -> dict[str, Any]:
    """A JSON object whose "format" is `kind`, and whose "version" this release can read."""
    try:
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}; give the path of an {kind}") from error
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not an {kind}, or is damaged ({error}); restore it, or make it again") from error
    if not isinstance(data, dict) or data.get("format") != kind or type(data.get("version")) is not int:
        raise Error(f"{path} is not an {kind}; give the path of one")
    if data["version"] > newest:
        raise Error(f"{path} has format {data['version']}, newer than this rlsched's {newest}; upgrade rlsched")
    return data
