"""Progress on standard error, for an elementwise check that turns out to be long."""

import sys
import time
from collections.abc import Iterator
from typing import Any, Self

QUIET_SECONDS = 2.0
SECONDS_BETWEEN_LINES = 5.0
BLOCK_SECONDS = 0.1
LARGEST_BLOCK = 1024
ADVICE = "For a check whose number of calls does not grow with the size, pass directions=8."


class ProgressDisplay:
    """Silent at first. Then a bar on a terminal, and plain lines in a pipe."""

    def __init__(self, total: int) -> None:
        self._total, self._done = total, 0
        self._start = time.monotonic()
        self._due = self._start + QUIET_SECONDS
        self._advised = False
        self._bar: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def blocks(self, count: int) -> Iterator[slice]:
        """Cut `count` elements into blocks that are each quick to check, and count them as done."""
        start, size = 0, 1
        while start < count:
            began, stop = time.monotonic(), min(start + size, count)
            yield slice(start, stop)
            now = time.monotonic()
            self._done += stop - start
            if now >= self._due and sys.stderr:
                self._show()
            quick = now - began < BLOCK_SECONDS
            start, size = stop, min(4 * size, LARGEST_BLOCK) if quick else max(size // 2, 1)

    def _show(self) -> None:
        if not self._advised:
            self._advised = True
            print(f"check_grad: checking {self._total} elements. {ADVICE}", file=sys.stderr)
            if sys.stderr.isatty():
                self._start_bar()
        if self._bar:
            self._bar.update(self._bar.task_ids[0], completed=self._done)
            return
        now = time.monotonic()
        self._due = now + SECONDS_BETWEEN_LINES
        left = (now - self._start) * (self._total / self._done - 1)
        line = f"check_grad: {self._done} of {self._total} elements, about {left:.0f} s left."
        print(line, file=sys.stderr, flush=True)

    def _start_bar(self) -> None:
        from rich import console, progress

        columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
        self._bar = progress.Progress(
            *columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False
        )
        self._bar.add_task("check_grad", total=self._total, completed=self._done)
        self._bar.start()
