"""Asks TVM's RPC tracker which servers it has, and for a free one.

TVM's own client tries a closed port for a minute, waits for an answer forever, and takes seconds
to import. The two requests that are needed are a line of JSON each.
"""

import json
import socket
import struct
from dataclasses import dataclass
from typing import Any

from tvmops.errors import UnavailableError
from tvmops.tune.addresses import Address
from tvmops.tune.trials import Host

MAGIC, REQUEST, SUMMARY = 0x2F271, 4, 6  # The same as in tvm.rpc.base.
FACTS = "tvmops"  # What a server adds to its entry.
ANSWER_SECONDS = 3.0
_WORD = struct.Struct("<i")


@dataclass(frozen=True)
class Server:
    """A tracker's entry. One that `tvmops serve` did not start has only a key and an address."""

    key: str
    address: Address
    host: Host | None = None
    device: str | None = None
    version: str | None = None
    started: float = 0.0


@dataclass(frozen=True)
class Listing:
    servers: list[Server]  # The oldest first.
    free: dict[str, int]  # For each key that has a server.

    def under(self, key: str) -> list[Server]:
        return [server for server in self.servers if server.key == key]


def listing(subject: str, tracker: Address) -> Listing:
    summary = _ask(subject, tracker, [SUMMARY])
    servers = sorted(map(_server, summary["server_info"]), key=lambda server: server.started)
    queues = summary["queue_info"]
    keys = sorted({server.key for server in servers})
    return Listing(servers, {key: queues[key]["free"] if key in queues else 0 for key in keys})


def reserve(subject: str, tracker: Address, key: str) -> tuple[Address, str]:
    """Return a free server's address, and the word that opens one session with it."""
    host, port, word = _ask(subject, tracker, [REQUEST, key, "", 1])
    return Address(host, port), word


def _server(entry: dict[str, Any]) -> Server:
    key, address = entry["key"].removeprefix("server:"), Address(*entry["addr"])
    if not (facts := entry.get(FACTS)):
        return Server(key, address)
    host = Host(facts["target"], facts["hardware"])
    return Server(key, address, host, facts["device"], facts["version"], facts["started"])


def _ask(subject: str, tracker: Address, request: list[Any]) -> Any:
    try:
        connection = socket.create_connection(tracker, ANSWER_SECONDS)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).lower()
        raise UnavailableError(
            f"{subject}: the tracker at {tracker} cannot be reached: {reason}. Start one with "
            "`tvmops tracker`, or check the address."
        ) from None
    try:
        with connection, connection.makefile("rb") as answers:
            connection.sendall(_WORD.pack(MAGIC))
            if answers.read(_WORD.size) == _WORD.pack(MAGIC):
                text = json.dumps(request).encode()
                connection.sendall(_WORD.pack(len(text)) + text)
                (size,) = _WORD.unpack(answers.read(_WORD.size))
                _, answer = json.loads(answers.read(size))
                return answer
    except (OSError, ValueError, TypeError, struct.error):
        pass
    raise UnavailableError(
        f"{subject}: {tracker} accepts connections, but does not answer as a tracker does. Check "
        "the port, and that `tvmops tracker` runs at the end of any tunnel."
    )
