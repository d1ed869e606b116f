"""How commands print: tables, JSON, and progress."""

import json
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table
from rich.text import Text

SECONDS_BETWEEN_LINES = 5


def print_json(data: Any) -> None:
    print(json.dumps(data, indent=2, allow_nan=False))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table, less the columns that have nothing in any row. In a pipe no cell is wrapped.

    A row may stop short of the last column.
    """
    rows = list(rows)
    filled = sorted({n for row in rows for n, cell in enumerate(row) if cell not in ("", "-")})
    headings = (columns[n] for n in filled)
    table = Table(*headings, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in table.columns:
        column.overflow = "fold"
    for row in rows:
        table.add_row(*(Text(row[n]) for n in filled if n < len(row)))
    Console(width=None if sys.stdout.isatty() else 1000).print(table)


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[..., None]]:
    """Yield a function to call after each piece of work. Progress goes to standard error."""
    if sys.stderr.isatty():
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(label, total=total)
            yield lambda *_: bar.advance(task)
        return
    done, printed = 0, time.monotonic()

    def advance(*_: object) -> None:
        nonlocal done, printed
        done += 1
        if time.monotonic() - printed >= SECONDS_BETWEEN_LINES:
            printed = time.monotonic()
            print(f"{label}: {done} of {total}", file=sys.stderr, flush=True)

    yield advance


@contextmanager
def status() -> Iterator[Callable[[str], None]]:
    """Yield a function that shows how work stands: in place on a terminal, else now and then."""
    if sys.stderr.isatty():
        with Console(stderr=True).status("Starting") as line:
            yield lambda text: line.update(Text(text))
        return
    printed = -math.inf

    def show(text: str) -> None:
        nonlocal printed
        if time.monotonic() - printed >= SECONDS_BETWEEN_LINES:
            printed = time.monotonic()
            print(text, file=sys.stderr, flush=True)

    yield show
