"""Keeps a fork from copying work that another thread has half done.

A forked child has only the thread that forked. Whatever another thread held stays held in it for
ever: a lock of ours or of LLVM's, a module that was being imported, or a helper's pipes. So a fork
waits until no other thread is preparing a kernel. One that merely runs a kernel holds nothing.
"""

import concurrent.futures.thread  # noqa: F401
import contextlib
import logging  # noqa: F401
import os
import threading
from collections.abc import Iterator

# This and the two above take locks before a fork that compiling needs too. Python calls the latest
# hook first, so they are imported before ours is registered.
import filelock  # noqa: F401

MOST_SECONDS = 120  # In case the other thread is itself waiting for the one that forks.

_changed = threading.Condition()
_busy: list[int] = []  # A thread is here once for each block that it is in.
_forking: set[int] = set()


@contextlib.contextmanager
def held_off() -> Iterator[None]:
    """Have another thread's fork wait for this block. Any number of threads may be in one."""
    me = threading.get_ident()
    with _changed:
        _changed.wait_for(lambda: me in _busy or _forking <= {me})
        _busy.append(me)
    try:
        yield
    finally:
        with _changed:
            _busy.remove(me)
            _changed.notify_all()


def _before() -> None:
    with _changed:
        _forking.add(threading.get_ident())
        _changed.notify_all()
        _changed.wait_for(lambda: _forking.issuperset(_busy), MOST_SECONDS)


def _after_in_parent() -> None:
    with _changed:
        _forking.discard(threading.get_ident())
        _changed.notify_all()


def _after_in_child() -> None:
    global _changed
    _changed = threading.Condition()
    _busy[:] = [thread for thread in _busy if thread == threading.get_ident()]
    _forking.clear()


os.register_at_fork(
    before=_before, after_in_parent=_after_in_parent, after_in_child=_after_in_child
)
