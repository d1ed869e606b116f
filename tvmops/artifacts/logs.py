"""Tuning logs on disk: where they are, and reading and adding to them."""

import fcntl
import functools
import json
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from tvmops.artifacts.records import Record, parse
from tvmops.errors import InvalidArgumentError

SHIPPED = Path(__file__).parents[1] / "tuning_logs"
LONGEST_LINE = 1 << 20
MOST_WARNINGS = 10  # For one log. A file that is no log at all would fill the screen.
# Where logs were joined, a byte-order mark or a record may follow a last line, cut or whole.
_BOUNDARY = re.compile(r'\ufeff|(?=\{"format":)')
_NOT_TEXT = re.compile(r"[\0\udc80-\udcff]")  # NUL, or what a byte that is not UTF-8 decodes to.
_PART_OF_A_TOKEN = re.compile(r"[\w.+\\-]*")


def own_folder() -> Path:
    """Return where the user's logs are: a job writes there, and calls read them."""
    if named := os.environ.get("TVMOPS_TUNING_LOGS"):
        return Path(os.path.expanduser(named))  # noqa: PTH111  Path's own raises for an unknown user.
    import platformdirs

    return platformdirs.user_data_path("tvmops") / "tuning_logs"


def folders(first: Path | None = None) -> list[Path]:
    """Return the folders to read. A record in an earlier one overrules those in later ones."""
    return [*([first] if first else []), own_folder(), SHIPPED]


def path_in(folder: Path, target: str, operator: str) -> Path:
    return folder / target.replace(":", "-") / f"{operator}.jsonl"


def chips(folders: Sequence[Path]) -> list[str]:
    """Return the CUDA targets that have logs."""
    return sorted(
        {p.name.replace("-", ":") for folder in folders for p in folder.glob("cuda-sm_*")}
    )


def read(path: Path) -> Sequence[Record]:
    """Return a log's records, and warn of those that are damaged. No log is an empty one."""
    try:
        status = path.stat()
        return _read(path, status.st_mtime_ns, status.st_size) if path.is_file() else ()
    except (FileNotFoundError, NotADirectoryError):
        return ()
    except OSError as error:
        _warn(f"{path}: the tuning log cannot be read ({error.strerror}), so it is not used.")
        return ()


@functools.lru_cache(256)
def _read(path: Path, *version: int) -> Sequence[Record]:
    records, skipped, first_not_text = [], 0, 0
    for number, line in enumerate(_lines(path), 1):
        for found in _parsed(line):
            if isinstance(found, Record):
                records.append(found)
            elif found is None:
                first_not_text = first_not_text or number
            elif (skipped := skipped + 1) <= MOST_WARNINGS:
                _warn(f"{path}, line {number}: this record is skipped, because {found}.")
    if first_not_text:
        _warn(
            f"{path}, line {first_not_text}: this record is skipped, with any others like it, "
            "because it is not UTF-8 text. Save the log as UTF-8."
        )
    if skipped > MOST_WARNINGS:
        _warn(f"{path}: in all, {skipped} records are skipped.")
    return records


def _lines(path: Path) -> Iterator[bytes | None]:
    """Yield each line, or None for one that is too long."""
    with path.open("rb") as file:
        while line := file.readline(LONGEST_LINE):
            rest = line
            while len(rest) == LONGEST_LINE and not rest.endswith(b"\n"):
                rest = file.readline(LONGEST_LINE)
            yield line if rest is line else None


def _parsed(line: bytes | None) -> Iterator[Record | str | None]:
    """Yield each record on a line, or what is wrong with it, or None if it is not text."""
    if line is None:
        yield f"it is longer than {LONGEST_LINE >> 20} MiB"
        return
    for part in _parts(line):
        try:
            yield None if _NOT_TEXT.search(part) else parse(part)
        except ValueError as error:
            if not _is_cut(part):
                yield str(error)


def _parts(line: bytes) -> list[str]:
    text = line.decode("utf-8-sig", "surrogateescape")
    return [part for part in _BOUNDARY.split(text) if part.strip()]


def _is_cut(part: str) -> bool:
    """Tell whether this is an unended JSON object whose only fault is that it stops early."""
    if part.startswith("{") and not part.endswith("\n"):
        try:
            json.loads(part)
        except json.JSONDecodeError as error:
            in_string = error.msg.startswith("Unterminated string")
            return in_string or bool(_PART_OF_A_TOKEN.fullmatch(part, error.pos))
        except (ValueError, RecursionError):  # Too many digits, or too deep.
            pass
    return False


@functools.cache
def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def append(path: Path, records: Sequence[Record]) -> None:
    """Add records in one write, so that jobs can share a log and a kill leaves whole lines."""
    data = "".join(record.to_json() + "\n" for record in records).encode()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(max(file.seek(0, os.SEEK_END) - LONGEST_LINE, 0))
            last = file.read().rpartition(b"\n")[2]
            # A cut line stays unended, which is how a reader knows that it is not damage.
            cut = any(map(_is_cut, _parts(last)[-1:]))
            shares_line = cut and len(last) + len(data) <= LONGEST_LINE
            file.write(b"\n" + data if data and last and not shares_line else data)
    except OSError as error:
        raise InvalidArgumentError(
            f"{path}: the tuning log cannot be written ({error.strerror}). Give another --log-dir."
        ) from None
