"""The master's own line to the server, for the requests that are no part of the load."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from time import monotonic
from typing import Any

import gevent

from loadtest.config.credentials import Credentials
from loadtest.config.settings import Settings
from loadtest.runs.records import SETUP_STAGE, Request
from loadtest.tasks.task import Call
from loadtest.transport.client import Client, NoConnection
from loadtest.transport.clock import LoopClock
from loadtest.transport.connection import Timing
from loadtest.transport.message import SLICE_BYTES, slices
from loadtest.transport.sender import Sender, encode
from servers.protocols.http import Response

_CLOSING_S = 0.05  # a server that is going to close a connection has done so by then


def keeps_connections(client: Client) -> bool:
    """After a good reply. Some servers close without saying so, and the next request fails."""
    gevent.sleep(_CLOSING_S)
    return not client.offered or client.offered.open


def path_of(client: Client, call: Call) -> str:
    return (
        next(slices(encode(client, call), SLICE_BYTES)).split(b" ", 2)[1].decode().partition("?")[0]
    )


class ServerLink:
    """No connection is used twice until a call has shown that connections last."""

    def __init__(
        self,
        url: str,
        settings: Settings,
        credentials: Credentials,
        emit: Callable[[Request], None],
    ) -> None:
        self._clock = LoopClock()
        self._client = Client(url, credentials.headers, settings, self._clock)
        self._sender = Sender(
            self._clock, credentials, stage=SETUP_STAGE, began=monotonic(), emit=emit
        )
        self._knows_keep_alive = False
        self._exchanges = 0

    @property
    def keep_alive(self) -> bool:
        """False once the server was seen to close a connection without saying so."""
        return self._client.keep_alive

    @property
    def addresses(self) -> int:
        return self._client.addresses.count

    def url_of(self, path: str) -> str:
        return self._client.url_of(path)

    def path_of(self, call: Call) -> str:
        return path_of(self._client, call)

    def fetch(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str] | None = None,
        body: bytes = b"",
        timeout_s: float | None = None,
    ) -> Response:
        client, response = self._client, Response()
        request = client.encode(method, path, headers or {}, body)
        with self._exchange():
            try:
                connection = client.pooled() or client.connect()
            except NoConnection as error:
                response.fail(error.kind, error.message)
            else:
                client.exchange(connection, request, response, Timing(), timeout_s)
        return response

    def send(self, call: Call) -> Request:
        with self._exchange():
            record = self._sender.send(self._client, call)
            assert record
            if record.outcome == "ok" and not self._knows_keep_alive:
                self._client.keep_alive = keeps_connections(self._client)
                self._knows_keep_alive = True
        return record

    def in_background(self, work: Callable[[], object]) -> Any:
        return gevent.spawn(work)

    def close(self) -> None:
        self._client.close()

    @contextmanager
    def _exchange(self) -> Iterator[None]:
        """The clock ticks only while a reply is awaited, so that it costs the load nothing."""
        if not self._exchanges:
            self._clock.__enter__()
        self._exchanges += 1
        try:
            yield
        finally:
            self._exchanges -= 1
            if not self._exchanges:
                self._clock.__exit__()
                if not self._knows_keep_alive:
                    self._client.close()
