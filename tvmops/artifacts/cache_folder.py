"""The cache's folder: where it is, which files are its own, who may write there, and its size."""

import contextlib
import errno
import grp
import os
import pwd
import re
import stat
import time
from pathlib import Path

from tvmops.artifacts.atomic import intended_name
from tvmops.errors import UnavailableError

LARGEST_BYTES = 256 << 20  # Some thousands of kernels.
ABANDONED_SECONDS = 3600  # A lock or a partial file of this age is a killed process's.
_SUBJECT_LETTERS = 40  # At four bytes each, a name stays within a file system's 255.
_MODULE_SUFFIXES = (".so", ".zip", ".json")
# The folder may be one that holds the user's other files too.
_OWN_NAME = re.compile(r"tvmops-.+-[0-9a-f]{32}\.(so|zip|json|lock)")


def location() -> Path:
    if named := os.environ.get("TVMOPS_CACHE_DIR"):
        return Path(os.path.expanduser(named))  # noqa: PTH111  Path's own raises for an unknown user.
    import platformdirs

    return platformdirs.user_cache_path("tvmops")


def path_of(subject: str, key: str) -> Path:
    """Return where a module is kept. Its key is 32 hexadecimal digits and a suffix."""
    return location() / f"tvmops-{subject[:_SUBJECT_LETTERS]}-{key}"


def create() -> None:
    """Make the folder if there is none, and raise OSError unless it is private."""
    location().mkdir(0o700, parents=True, exist_ok=True)
    check_private(location())


def check_private(path: Path) -> None:
    """Raise OSError if another user could have written this, and so could run code as this one."""
    status = path.stat()
    if status.st_uid != os.geteuid():
        raise OSError(errno.EPERM, "it belongs to another user")
    by_group = status.st_mode & stat.S_IWGRP and not _is_own_group(status.st_gid)
    if by_group or status.st_mode & stat.S_IWOTH:
        raise OSError(errno.EPERM, "other users may write there")


def _is_own_group(number: int) -> bool:
    """Many systems give each user a group of the same name, and let it write to new folders."""
    try:
        user, group = pwd.getpwuid(os.geteuid()), grp.getgrgid(number)
    except KeyError:
        return False
    alone = set(group.gr_mem) <= {user.pw_name}
    return alone and (group.gr_gid, group.gr_name) == (user.pw_gid, user.pw_name)


def modules() -> dict[Path, int]:
    """Return the size of each cached module, from the most recently used."""
    return {p: s.st_size for p, s in _own_files().items() if p.suffix in _MODULE_SUFFIXES}


def mark_used(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)


def make_room(size: int) -> None:
    """Delete what killed processes left, and the least recently used modules until `size` fits."""
    for path, status in _own_files().items():
        if path.suffix in _MODULE_SUFFIXES:
            size += status.st_size
            unwanted = size > LARGEST_BYTES
        else:
            unwanted = time.time() - status.st_mtime > ABANDONED_SECONDS
        if unwanted:
            path.unlink(missing_ok=True)


def clear() -> None:
    """Delete the cache's own files. A process that has loaded a module keeps it."""
    for path in _own_files():
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise UnavailableError(f"{path}: this cannot be deleted ({error.strerror}).") from None


def _own_files() -> dict[Path, os.stat_result]:
    """Return this user's modules, locks and partial files, from the newest."""
    found = {}
    for path in location().glob("*tvmops-*") if os.access(location(), os.R_OK) else ():
        with contextlib.suppress(OSError):  # Another process may delete it meanwhile.
            status = path.lstat()
            is_mine = stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()
            if is_mine and _OWN_NAME.fullmatch(intended_name(path)):
                found[path] = status
    return dict(sorted(found.items(), key=lambda item: -item[1].st_mtime_ns))
