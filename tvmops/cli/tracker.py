"""`tvmops tracker`: the directory in which tuning jobs find servers."""

from tvmops.cli import listening
from tvmops.tune import rpc
from tvmops.tune.addresses import LOOPBACK


def tracker(host: listening.ListenHost = LOOPBACK, port: listening.ListenPort = 9190) -> None:
    """Run the tracker through which tuning jobs find their servers, until it is stopped."""
    listening.end_on_signals()
    listener, address = listening.listen("tracker", host, port)
    rpc.import_rpc()
    listening.say(f"The tracker is listening on {address}")
    listening.run_until_stopped("tracker", lambda: rpc.run_tracker(listener))
