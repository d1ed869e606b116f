"""What `tvmops tracker` and `tvmops serve` share: a socket, and running until they are stopped."""

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable
from typing import Annotated

import typer

from tvmops.errors import UnavailableError
from tvmops.tune import addresses
from tvmops.tune.addresses import Address

ListenHost = Annotated[
    str,
    typer.Option(
        "--host", metavar="HOST", help="Where to listen. Whoever reaches it can run any code."
    ),
]
ListenPort = Annotated[
    int, typer.Option("--port", metavar="PORT", help="The port to listen on. 0 takes a free one.")
]


def end_on_signals() -> None:
    """Have Ctrl-C and SIGTERM end the process at once: TVM's loops cannot be asked to stop.

    Nothing needs saving, and a measuring process ends with its input.
    """
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os._exit(0))


def listen(subject: str, host: str, port: int) -> tuple[socket.socket, Address]:
    if host and (warning := addresses.exposure(subject, host)):
        print(warning, file=sys.stderr, flush=True)
    listener = addresses.listen(subject, Address(host, port))
    return listener, Address(*listener.getsockname()[:2])


def run_until_stopped(subject: str, loop: Callable[[], object]) -> None:
    """Run `loop` in another thread, since Python handles no signal while this one is in C."""
    thread = threading.Thread(target=loop, daemon=True)
    thread.start()
    while thread.is_alive():
        thread.join(0.2)  # A signal that lands in another thread does not wake this one.
    raise UnavailableError(f"{subject}: it stopped listening because of the error above.")


def say(line: str) -> None:
    print(line, flush=True)
