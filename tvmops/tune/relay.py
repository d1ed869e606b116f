"""Runs inside the process that holds a `Link`'s session, and passes its calls on."""

import contextlib
from collections.abc import Callable, Collection
from typing import Any

from tvmops.child import answer_requests
from tvmops.errors import UnavailableError
from tvmops.tune import directory, rpc
from tvmops.tune.addresses import Address


class _Relay:
    _function: Callable[[bytes], str]
    _word = ""

    def start(self) -> None:
        rpc.import_rpc()

    def reserve(self, tracker: Address, key: str, wanted: Collection[Address]) -> Address | None:
        """Reserve one of the wanted servers, if any is free."""
        with contextlib.suppress(UnavailableError):
            # The tracker hands out a key's servers in turn, so this sees each free one.
            for _ in range(directory.listing("tune", tracker).free.get(key, 0)):
                server, self._word = directory.reserve("tune", tracker, key)
                if server in wanted:
                    return server
                rpc.decline_session(server, self._word)
        return None

    def connect(self, server: Address) -> None:
        self._function = rpc.open_session(server, self._word)

    def call(self, request: bytes) -> str:
        return str(self._function(request))


def serve() -> None:
    """Answer requests, each the name of a method of `_Relay` and its arguments."""
    relay = _Relay()

    def answer(request: tuple[Any, ...]) -> object:
        try:
            return getattr(relay, request[0])(*request[1:])
        except UnavailableError:
            raise
        except RuntimeError:  # TVM's word for any failure of the connection.
            return ConnectionError()

    answer_requests(answer)
