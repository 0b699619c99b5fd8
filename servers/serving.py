"""What the servers that we ship have in common: a socket, a way to run, and plain pages."""

import errno
import socket
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CollectorRegistry, generate_latest

from servers.errors import SetupError

BACKLOG = 4096  # a stage may open thousands of connections at once


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """A listening socket and its URL. Port 0 picks a free one."""
    family, name = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    try:
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(f"Port {port} on {host} is in use. Choose another --port.") from None
        raise SetupError(
            f"Cannot listen on {name}:{port}: {error.strerror}. Check --host and --port."
        ) from None
    return listener, f"http://{name}:{listener.getsockname()[1]}"


def serve(app: web.Application, listener: socket.socket, **options: Any) -> None:
    """Runs until SIGINT or SIGTERM. `options` are those of aiohttp's `run_app`."""
    web.run_app(app, sock=listener, backlog=BACKLOG, access_log=None, print=None, **options)


def fixed_page(document: object) -> Handler:
    async def page(_: web.Request) -> web.Response:
        return web.json_response(msgspec.to_builtins(document))

    return page


def metrics_page(registry: CollectorRegistry) -> Handler:
    async def page(_: web.Request) -> web.Response:
        kind = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=generate_latest(registry), headers=kind)

    return page
