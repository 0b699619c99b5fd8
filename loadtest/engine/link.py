"""All that the engine knows of the network: the master's line to the server, beside the load."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from loadtest.config.credentials import Credentials
from loadtest.config.settings import Settings
from loadtest.runs.records import Request
from loadtest.tasks.task import Call
from servers.protocols.http import Response


class Background(Protocol):
    """Work that goes on while the engine waits."""

    def get(self) -> Any:
        """Its result, once it is ready."""

    def ready(self) -> bool: ...

    def kill(self) -> None: ...


class Link(Protocol):
    @property
    def keep_alive(self) -> bool:
        """False once the server was seen to close a connection without saying so."""

    @property
    def addresses(self) -> int:
        """How many the server's name stands for."""

    def url_of(self, path: str) -> str: ...

    def path_of(self, call: Call) -> str:
        """As it goes on the wire, without its query."""

    def fetch(
        self,
        method: str,
        path: str,
        headers: Mapping[str, str] | None = None,
        body: bytes = b"",
        timeout_s: float | None = None,
    ) -> Response: ...

    def send(self, call: Call) -> Request: ...

    def in_background(self, work: Callable[[], object]) -> Background: ...

    def close(self) -> None: ...


# From an address, and what to do with the record of each call.
Connect = Callable[[str, Settings, Credentials, Callable[[Request], None]], Link]
