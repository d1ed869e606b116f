"""`tvmops serve`: offers this host's processor or GPU to tuning jobs."""

from typing import Annotated

import typer

from tvmops.cli import listening
from tvmops.runtime.cuda import driver
from tvmops.runtime.cuda.gpu import GpuError
from tvmops.tune import directory, rpc, server
from tvmops.tune.addresses import LOOPBACK, tracker_address
from tvmops.tune.measurer import Measurer


def serve(
    tracker: Annotated[str, typer.Option(metavar="HOST:PORT", help="The tracker to join.")],
    key: Annotated[str, typer.Option(metavar="NAME", help="The name that jobs ask for.")],
    host: listening.ListenHost = LOOPBACK,
    port: listening.ListenPort = 0,
    device: Annotated[
        str | None,
        typer.Option(metavar="cpu|cuda", help="What to measure on. A GPU, if there is one."),
    ] = None,
) -> None:
    """Measure candidates for tuning jobs on this host, until it is stopped.

    Start one server for each GPU, and choose it with CUDA_VISIBLE_DEVICES.
    """
    listening.end_on_signals()
    joined = tracker_address("serve", tracker)
    server.check_key(key)
    measurer = Measurer("serve", device or _best_device())
    directory.listing("serve", joined)  # A wrong address is an error now, and a wait only later.
    listener, address = listening.listen("serve", host, port)
    rpc.import_rpc()
    listening.say(f"Serving {measurer.host.target} under the key {key} on {address}")
    listening.run_until_stopped(
        "serve", lambda: server.run(listener, joined, key, measurer, listening.say)
    )


def _best_device() -> str:
    try:
        return "cuda" if driver.count() else "cpu"
    except GpuError:
        return "cpu"
