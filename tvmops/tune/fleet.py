"""Shares a job's candidates among the servers that a tracker has under one key."""

import contextlib
import queue
import threading
import time
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from tvmops.child import TICK_SECONDS, Cancelled
from tvmops.errors import Error, UnavailableError
from tvmops.tune import directory
from tvmops.tune.addresses import Address
from tvmops.tune.directory import Server
from tvmops.tune.link import Link, Lost
from tvmops.tune.trials import Compiled, Trial, Work
from tvmops.version import VERSION

POLL_SECONDS = 0.5  # Between looks for servers that have joined or become free.
BUSY_SECONDS = 3.0  # The servers of a job that has just ended need a moment to come back.
RETURN_SECONDS = 15.0  # How long a job goes on with no server.


@dataclass
class _Batch:
    """One call of `measure`."""

    work: Work
    seconds: float
    deadline: float
    waiting: deque[Compiled]
    done: queue.SimpleQueue[tuple[Compiled, Trial]] = field(default_factory=queue.SimpleQueue)
    over: threading.Event = field(default_factory=threading.Event)

    def has_next(self) -> bool:
        in_time = time.monotonic() + self.seconds <= self.deadline
        return bool(self.waiting) and in_time and not self.over.is_set()


class Fleet:
    """One thread watches the tracker, and one for each server feeds it. Close it after use."""

    def __init__(self, tracker: Address, key: str, device: str | None) -> None:
        self._tracker, self._key, self._device = tracker, key, device
        self._changed = threading.Condition()  # Guards the batch and the servers below.
        self._batch: _Batch | None = None
        self._suitable: set[Address] = set()
        self._held: set[Address] = set()
        self._unable: set[Address] = set()  # Those that cannot even time the default kernel.
        self._seeking = 0  # Threads that have no server yet.
        self._closing = threading.Event()
        self._news: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._told: set[str] = set()
        self._last_loss = ""
        self._target: str | None = None
        first = self._first_server()
        assert first.host
        self.host, self._target = first.host, first.host.target
        self._feeders: list[threading.Thread] = []
        self._watcher = threading.Thread(target=self._watch, daemon=True)
        self._watcher.start()

    def measure(
        self, work: Work, candidates: Iterable[Compiled], seconds: float, deadline: float
    ) -> Iterator[tuple[Compiled, Trial]]:
        batch = _Batch(work, seconds, deadline, deque(candidates))
        missing, served = len(batch.waiting), time.monotonic()
        with self._changed:
            self._batch = batch
            self._changed.notify_all()
        try:
            while missing and ((now := time.monotonic()) < deadline or not batch.done.empty()):
                self._warn()
                try:
                    finished = batch.done.get(timeout=TICK_SECONDS)
                except queue.Empty:
                    if missing == len(batch.waiting) and now + seconds > deadline:
                        return
                    if self._held:
                        served = now
                    elif now - served > RETURN_SECONDS or self._none_is_able():
                        raise self._no_server() from None
                    continue
                missing -= 1
                yield finished
                served = time.monotonic()
            self._warn()
        finally:
            batch.over.set()

    def close(self) -> None:
        with self._changed:
            self._closing.set()
            self._changed.notify_all()
        for feeder in self._feeders:
            feeder.join()

    def _first_server(self) -> Server:
        """Return the key's oldest server that suits the job, once any of the key's is free."""
        limit = time.monotonic() + BUSY_SECONDS
        while True:
            listing = directory.listing("tune", self._tracker)
            servers = listing.under(self._key)
            start = f"tune: the tracker at {self._tracker} has"
            if not servers:
                keys = ", ".join(listing.free)
                raise UnavailableError(
                    f"{start} no server with the key {self._key!r}. "
                    + (f"Its keys are: {keys}." if keys else "Start one with `tvmops serve`.")
                )
            suitable = [server for server in servers if not self._objection(server)]
            if not suitable:
                reasons = "; ".join(f"{s.address} {self._objection(s)}" for s in servers)
                raise UnavailableError(f"{start} no usable server for {self._key!r}: {reasons}.")
            if listing.free[self._key]:
                return suitable[0]
            if time.monotonic() > limit:
                raise UnavailableError(
                    f"{start} {len(servers)} server{'s' * (len(servers) > 1)} with the key "
                    f"{self._key!r}, but all are busy. Wait for the other job, or start another."
                )
            time.sleep(POLL_SECONDS)

    def _objection(self, server: Server) -> str | None:
        if server.host is None:
            return "was not started by `tvmops serve`"
        if server.version != VERSION:
            return f"runs tvmops {server.version}, but this is {VERSION}"
        if self._target not in (None, server.host.target):
            return f"is {server.host.target}, but the job is for {self._target}"
        if self._device not in (None, server.device):
            return f"serves {server.device}, but the job is for {self._device}"
        return None

    def _watch(self) -> None:
        while True:
            servers = []  # Open sessions need no tracker, so the job goes on without one.
            with contextlib.suppress(UnavailableError):
                servers = directory.listing("tune", self._tracker).under(self._key)
            for server in servers:
                if objection := self._objection(server):
                    self._news.put(f"{server.address} {objection}, so it is left out")
            with self._changed:
                if self._closing.is_set():
                    return
                self._suitable = {s.address for s in servers if not self._objection(s)}
                while self._seeking < len(self._wanted()):
                    self._seeking += 1
                    self._feeders.append(threading.Thread(target=self._feed, daemon=True))
                    self._feeders[-1].start()
            self._closing.wait(POLL_SECONDS)

    def _wanted(self) -> set[Address]:
        with self._changed:
            return self._suitable - self._held - self._unable

    def _none_is_able(self) -> bool:
        return bool(self._unable) and not self._wanted() and not self._held

    def _feed(self) -> None:
        link = Link(self._closing.is_set)
        try:
            self._seek(link)
            while True:
                self._measure_next(link)
        except Cancelled:
            pass
        except (Lost, Error) as loss:
            problem = f"failed ({str(loss).rstrip('.')})" if isinstance(loss, Error) else loss
            self._last_loss = f"{link.server or 'that was sought'} {problem}"
            self._news.put(self._last_loss)
            if isinstance(loss, Error) and link.server:
                self._unable.add(link.server)
        finally:
            with self._changed:
                self._held -= {link.server}
            link.close()

    def _seek(self, link: Link) -> None:
        connected = False
        try:
            link.start()
            while not connected:
                if wanted := self._wanted():
                    connected = link.connect(self._tracker, self._key, wanted)
                if not connected and self._closing.wait(POLL_SECONDS):
                    raise Cancelled
        finally:
            with self._changed:
                self._seeking -= 1
                if connected and link.server:
                    self._held.add(link.server)

    def _measure_next(self, link: Link) -> None:
        with self._changed:
            while not ((batch := self._batch) and batch.has_next()):
                if self._closing.is_set():
                    raise Cancelled
                self._changed.wait()
            compiled = batch.waiting.popleft()
        try:
            if trial := link.measure(batch.work, compiled, batch.seconds, batch.over.is_set):
                batch.done.put((compiled, trial))
        except (Lost, Error):
            with self._changed:
                batch.waiting.appendleft(compiled)
                self._changed.notify_all()
            raise

    def _warn(self) -> None:
        """Give each warning once, in the caller's thread."""
        while not self._news.empty():
            if (news := self._news.get()) not in self._told:
                self._told.add(news)
                warnings.warn(f"tune: the server {news}.", stacklevel=3)

    def _no_server(self) -> UnavailableError:
        why = f"The server {self._last_loss}." if self._last_loss else "None became free."
        return UnavailableError(
            f"tune: the tracker at {self._tracker} has no working server left with the key "
            f"{self._key!r}. {why}"
        )
