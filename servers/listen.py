"""Opens the listening socket of a server that we ship."""

import errno
import socket

from servers.errors import SetupError


def listen(host: str, port: int) -> tuple[socket.socket, str]:
    """A listening socket and its URL. Port 0 picks a free one."""
    family, name = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    if not 0 <= port <= 65535:
        raise SetupError(f"--port {port} is not a port. Give a number up to 65535.")
    try:
        listener = socket.create_server((host, port), family=family, backlog=4096)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SetupError(f"Port {port} on {host} is in use. Choose another --port.") from None
        raise SetupError(
            f"Cannot listen on {name}:{port}: {error.strerror}. Check --host and --port."
        ) from None
    return listener, f"http://{name}:{listener.getsockname()[1]}"
