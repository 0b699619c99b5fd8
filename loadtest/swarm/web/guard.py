"""Keeps other web sites from using the page through the user's browser.

Locust allows every origin, and a run sends load to whatever host its form names.
"""

import ipaddress
import socket
from collections.abc import Iterable
from typing import Any
from urllib.parse import urlsplit
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment


def guard(app: WSGIApplication, web_host: str, display_name: str | None) -> WSGIApplication:
    """`display_name` is Locust's --web-host-display-name: the address of a proxy in front."""
    proxy = _authority(display_name or "")
    names = {"localhost", web_host.lower(), socket.gethostname().lower(), _name(proxy)} - {""}

    def guarded(request: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if refusal := _refusal(request, names, proxy):
            start_response("403 Forbidden", [("Content-Type", "text/plain")])
            return [refusal.encode()]

        def start(status: str, headers: list[tuple[str, str]], *error: Any) -> Any:
            kept = [pair for pair in headers if not pair[0].lower().startswith("access-control-")]
            return start_response(status, [*kept, ("X-Frame-Options", "SAMEORIGIN")], *error)

        return app(request, start)

    return guarded


def _refusal(request: WSGIEnvironment, names: set[str], proxy: str) -> str | None:
    host = request.get("HTTP_HOST", "").lower()
    # A site can point its own name at this machine, but cannot own a bare address.
    if _name(host) not in names and not _is_address(_name(host)):
        return (
            "This page does not answer to that host name. Use its IP address, or start Locust "
            "with --web-host-display-name set to the address that you browse to."
        )
    origin = request.get("HTTP_ORIGIN")
    foreign = origin is not None and _authority(origin) not in {host, proxy} - {""}
    opened = request["REQUEST_METHOD"] == "GET" and request.get("HTTP_SEC_FETCH_DEST") == "document"
    if foreign or (
        request.get("HTTP_SEC_FETCH_SITE") in ("cross-site", "same-site") and not opened
    ):
        return "Requests from other web sites are refused. Open the page itself."
    return None


def _authority(url: str) -> str:
    return url.lower().split("://", 1)[-1].partition("/")[0]


def _name(authority: str) -> str:
    try:
        return urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
