"""`--metrics-port`: the master's Prometheus page, which covers every worker.

Under Locust the threads here are greenlets on the loop that may also carry the streams.
"""

import contextlib
import errno
import os
import socket
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any

from loadtest.config.settings import Settings
from loadtest.engine.observer import Observer
from loadtest.figures.schema import Summary
from loadtest.live.exposition import CONTENT_TYPE, pieces
from loadtest.live.run_state import LiveRun
from loadtest.runs.records import Run
from servers.errors import SetupError

LINGER_S = 5.0  # the shipped Prometheus config scrapes every 2 s
_STRETCH_S = 0.0005  # of rendering, before the streams get the loop back


class Exporter(Observer):
    """One for the process. It shows the latest run only, which keeps the labels bounded."""

    def __init__(self) -> None:
        self._server: _Server | None = None
        self._run: LiveRun | None = None
        self._ended_at: float | None = None
        self._end_scraped = threading.Event()

    def configured(self, settings: Settings) -> None:
        if self._server or settings.metrics_port is None:
            return
        self._server = _listen(settings.metrics_host, settings.metrics_port, self._scrape)
        threading.Thread(target=self._server.serve_forever, args=[0.1], daemon=True).start()

    def run_began(self, run: Run, settings: Settings, folder: Path) -> Observer:
        self._run, self._ended_at = LiveRun(run, settings), None
        self._end_scraped = threading.Event()
        return self._run

    def run_ended(self, summary: Summary | None, problem: str | None) -> None:
        # A later run that could not start leaves the earlier one's figures as they are.
        if self._run and self._ended_at is None:
            self._run.stage_ended(summary)
            self._ended_at = time.monotonic()

    def close(self) -> None:
        """Waits a little for the scrape that takes the run's last values."""
        if not self._server:
            return
        if self._ended_at is not None:
            self._end_scraped.wait(max(self._ended_at + LINGER_S - time.monotonic(), 0))
        self._server.shutdown()
        self._server.server_close()
        self._server = None

    def _scrape(self, send: Callable[[bytes], None]) -> None:
        # Taken first: a page that was begun before the end does not hold the last values.
        final = self._end_scraped if self._ended_at is not None else None
        page, resumed = [], time.perf_counter()
        for piece in pieces(self._run) if self._run else ():
            page.append(piece)
            if time.perf_counter() - resumed > _STRETCH_S:
                time.sleep(0.001)  # Not 0, which would not let gevent poll the sockets.
                resumed = time.perf_counter()
        send(b"".join(page))
        if final:
            final.set()


_Scrape = Callable[[Callable[[bytes], None]], None]


class _Server(ThreadingTCPServer):
    daemon_threads = True
    allow_reuse_address = os.name == "posix"  # On Windows it would take over a port in use.

    def __init__(self, host: str, port: int, scrape: _Scrape) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.scrape = scrape
        super().__init__((host, port), _Handler)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # a scraper that gave up is not the run's problem
            super().handle()

    def do_GET(self) -> None:
        if self.path.partition("?")[0] in ("/", "/metrics"):
            self.server.scrape(self._send)
        else:
            self.send_error(404, "The metrics are at /metrics")

    def _send(self, page: bytes) -> None:
        self.send_response(200)
        self.send_header("Content-Type", CONTENT_TYPE)
        self.send_header("Content-Length", str(len(page)))
        self.end_headers()
        self.wfile.write(page)

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes stay off the terminal."""


def _listen(host: str, port: int, scrape: _Scrape) -> _Server:
    if not host:  # which to a socket means every interface
        raise SetupError("--metrics-host is empty. Give an address such as 127.0.0.1.")
    try:
        return _Server(host, port, scrape)
    except (OSError, TypeError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            message = f"Port {port} on {host} is in use. Choose another --metrics-port."
        else:
            cause = getattr(error, "strerror", None) or "that is not an address"
            message = (
                f"Cannot serve metrics on port {port} of {host}: {cause}. "
                "Check --metrics-host and --metrics-port."
            )
        raise SetupError(message) from None
