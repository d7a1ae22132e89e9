"""Checks a caller's path, and replaces a file atomically without leaving drafts behind."""

import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from .._errors import KVPluginsError

if sys.platform != "win32":
    import fcntl

AnyPath = str | os.PathLike[str]
_DRAFT_PREFIX = ".kvplugins-draft-"


def checked(path: object) -> Path:
    """A caller's path, with `~` expanded. As in a shell, one that names no user is an ordinary character."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise KVPluginsError(f"A path must be a string or a Path, not {type(path).__name__}.")
    try:
        name = os.fsdecode(path)
        if b"\0" in os.fsencode(name):
            raise ValueError("it has a NUL character")
        return Path(os.path.expanduser(name))
    except (TypeError, ValueError) as error:
        raise KVPluginsError(f"{path!r} cannot name a file: {error}. Choose another name.") from error


def is_utf8(path: Path) -> bool:
    """safetensors takes no other names."""
    return os.fsencode(path).decode(errors="replace") == str(path)


@contextmanager
def replacing(path: Path, mode: int = 0o600) -> Iterator[Path]:
    """Give the name of a draft to write, which takes the place of `path` if all goes well. Raises `OSError`."""
    target = _replaceable(path)
    _remove_dead_drafts(target.parent)
    with _draft_folder(target.parent) as folder:
        draft = folder / "draft"
        yield draft
        draft.chmod(mode)
        with draft.open("r+b") as written:
            os.fsync(written.fileno())
        draft.replace(target)


def check_writable(path: Path) -> None:
    """Raise now the `OSError` that `replacing` would raise after long work."""
    with _draft_folder(_replaceable(path).parent):
        pass


def _replaceable(path: Path) -> Path:
    """Where `path` leads, so that a link stays a link. A device or a pipe must not be replaced."""
    target = Path(os.path.realpath(path))
    with suppress(FileNotFoundError):
        if not stat.S_ISREG(target.stat().st_mode):
            raise OSError("it is not a regular file")
    return target


@contextmanager
def _draft_folder(parent: Path) -> Iterator[Path]:
    """A private folder, locked while it is in use. The system frees the lock however the process ends."""
    while True:
        folder = Path(tempfile.mkdtemp(dir=parent, prefix=_DRAFT_PREFIX))
        try:
            with _lock(folder) as state:
                if state != "taken":  # or else another saver found it before we had locked it, and is removing it
                    yield folder
                    return
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _remove_dead_drafts(parent: Path) -> None:
    with suppress(OSError), os.scandir(parent) as entries:
        for entry in entries:
            if entry.name.startswith(_DRAFT_PREFIX) and entry.is_dir(follow_symlinks=False):
                with suppress(OSError), _lock(Path(entry.path)) as state:
                    if state == "ours":
                        shutil.rmtree(entry.path)


@contextmanager
def _lock(folder: Path) -> Iterator[Literal["ours", "taken", "unknown"]]:
    """Try to lock a draft's folder. It is then "ours" or "taken", or "unknown" where the system has no locks."""
    if sys.platform == "win32":
        yield "unknown"
        return
    descriptor = None
    state: Literal["ours", "taken", "unknown"]
    try:
        try:
            descriptor = os.open(folder / "lock", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            state = "ours" if os.path.samestat(os.fstat(descriptor), os.stat(folder / "lock")) else "taken"
        except (BlockingIOError, FileNotFoundError):
            state = "taken"
        except OSError:
            state = "unknown"
        yield state
    finally:
        if descriptor is not None:
            os.close(descriptor)
