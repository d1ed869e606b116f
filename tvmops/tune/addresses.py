"""Reads network addresses, and listens on them."""

import errno
import ipaddress
import os
import socket
from typing import NamedTuple

from tvmops.errors import InvalidArgumentError, UnavailableError

LOOPBACK = "127.0.0.1"
LAST_PORT = 65535
# A peer whose machine or network has gone is dropped after about a minute.
_KEEPALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 3}


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def tracker_address(subject: str, text: str) -> Address:
    host, _, port = text.rpartition(":")
    bracketed = host.startswith("[") and host.endswith("]")
    host = host[1:-1] if bracketed else host
    plain = host and not set(host) & set(" /" if bracketed else " /:")
    if not (plain and port.isdecimal() and 0 < int(port) <= LAST_PORT):
        raise InvalidArgumentError(
            f"{subject}: --tracker is {text!r}, but must be HOST:PORT, such as 127.0.0.1:9190."
        )
    return Address(host, int(port))


def exposure(subject: str, host: str) -> str | None:
    """Return the warning for listening on `host`, unless only this machine can reach it."""
    try:
        private = ipaddress.ip_address(host).is_loopback
    except ValueError:
        private = host == "localhost"
    if private:
        return None
    return (
        f"{subject}: warning: --host {host} is not a loopback address. TVM's RPC has no "
        "authentication and runs any code that it is sent, so anyone who can reach this port can "
        "run code on the servers. Prefer 127.0.0.1 and an SSH tunnel."
    )


def listen(subject: str, address: Address) -> socket.socket:
    """Return a listening socket. Port 0 takes any free port."""
    if not 0 <= address.port <= LAST_PORT:
        raise InvalidArgumentError(
            f"{subject}: --port is {address.port}, but must be from 0 to {LAST_PORT}."
        )
    if not address.host:  # The system would take it for every address.
        raise InvalidArgumentError(f"{subject}: --host is empty, but must be an address.")
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        number = error.errno or 0  # A failed look-up has a negative one.
        reason = os.strerror(number) if number > 0 else "the name is not known"
        flag = "--port" if number in (errno.EADDRINUSE, errno.EACCES) else "--host"
        raise UnavailableError(
            f"{subject}: cannot listen on {address}: {reason.lower()}. Choose another {flag}."
        ) from None
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # Connections inherit these.
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            listener.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return listener
