"""`--metrics-port`: the master's Prometheus page, which covers every worker.

Under Locust the threads here are greenlets on the loop that may also carry the streams.
"""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from socketserver import ThreadingTCPServer
from typing import Any

from prometheus_client import generate_latest

from loadtest.config.settings import Settings
from loadtest.engine.observer import Observer
from loadtest.figures.schema import Summary
from loadtest.live.exposition import Page
from loadtest.live.run_state import LiveRun
from loadtest.runs.records import Run
from servers.errors import SetupError, or_else

LINGER_S = 5.0  # the shipped Prometheus config scrapes every 2 s
_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class Exporter(Observer):
    """One for the process. It shows the latest run only, which keeps the labels bounded."""

    def __init__(self) -> None:
        self._server: _Server | None = None
        self._run: LiveRun | None = None
        self._ended_at: float | None = None
        self._end_scraped = threading.Event()

    def configured(self, settings: Settings) -> None:
        host, port = settings.metrics_host, settings.metrics_port
        if self._server or port is None:
            return
        if not host:  # which to a socket means every interface
            raise SetupError("--metrics-host is empty. Give an address such as 127.0.0.1.")
        failure = f"Cannot serve metrics on port {port} of {host}"
        cure = "Choose another --metrics-port, or check --metrics-host."
        with or_else(failure, cure, OSError, TypeError, UnicodeError):
            self._server = _Server(host, port, self)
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

    def scrape(self, send: Callable[[bytes], None]) -> None:
        # Taken first: a page that was begun before the end does not hold the last values.
        final = self._end_scraped if self._ended_at is not None else None
        send(generate_latest(Page(self._run)) if self._run else b"")
        if final:
            final.set()


class _Server(ThreadingTCPServer):
    daemon_threads = True
    allow_reuse_address = os.name == "posix"  # On Windows it would take over a port in use.

    def __init__(self, host: str, port: int, exporter: Exporter) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.exporter = exporter
        super().__init__((host, port), _Handler)


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = 10

    def handle(self) -> None:
        with contextlib.suppress(OSError):  # a scraper that gave up is not the run's problem
            super().handle()

    def do_GET(self) -> None:
        if self.path.partition("?")[0] in ("/", "/metrics"):
            self.server.exporter.scrape(self._send)
        else:
            self.send_error(404, "The metrics are at /metrics")

    def _send(self, page: bytes) -> None:
        self.send_response(200)
        self.send_header("Content-Type", _CONTENT_TYPE)
        self.send_header("Content-Length", str(len(page)))
        self.end_headers()
        self.wfile.write(page)

    def log_message(self, format: str, *args: Any) -> None:
        """Scrapes stay off the terminal."""
