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
from loadtest.transport.sender import Sender
from servers.protocols.http import Response

_CLOSING_S = 0.05  # a server that is going to close a connection has done so by then


def keeps_connections(client: Client) -> bool:
    """After a good reply. Some servers close without saying so, and the next request fails."""
    gevent.sleep(_CLOSING_S)
    return not client.offered or client.offered.open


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
        self.client = Client(url, credentials.headers, settings, self._clock)
        self._sender = Sender(self._clock, credentials, SETUP_STAGE, monotonic(), emit)
        self._knows_keep_alive = False
        self._exchanges = 0

    def fetch(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str] | None = None,
        body: bytes = b"",
        timeout_s: float | None = None,
    ) -> Response:
        client, response = self.client, Response()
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
            self._sender.send(self.client, call, record := self._sender.blank(call))
            if record.outcome != "ok":
                return record
            self._sender.emit(record)
            if not self._knows_keep_alive:
                self.client.keep_alive = keeps_connections(self.client)
                self._knows_keep_alive = True
        return record

    def in_background(self, work: Callable[[], object]) -> Any:
        return gevent.spawn(work)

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
                    self.client.close()
