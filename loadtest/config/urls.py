"""Addresses as users type them: their origin, and the part of them that may be shown."""

import re
from urllib.parse import urlsplit

from servers.errors import SetupError

HIDDEN = "***"
# Any other field of a query may be a key: Azure Functions calls its own `code`.
HARMLESS_IN_A_QUERY = ("api-version",)
_USUAL_PORTS = {"http": 80, "https": 443}


def full_url(url: str) -> str:
    url = url if "://" in url else f"http://{url}"
    try:
        _ = urlsplit(url).port
    except ValueError:
        raise SetupError(
            "An address is malformed. Write it as http://HOST:PORT, with an IPv6 host in brackets."
        ) from None
    return url


def origin(url: str) -> str:
    """The scheme, host and port, which together own a key."""
    parts = urlsplit(full_url(url.strip()))
    return f"{parts.scheme}://{parts.hostname}:{parts.port or _USUAL_PORTS.get(parts.scheme)}"


def same_origin(one: str, other: str) -> bool:
    """A malformed address is the same as no other."""
    try:
        return origin(one) == origin(other)
    except SetupError:
        return False


def public_url(url: str) -> str:
    """The address without its user and password, or any field of its query that may be a key."""
    address, _, query = re.sub(r"^(\w+://)?[^/]*@", r"\1", url).partition("?")
    kept = [field for field in query.split("&") if field.partition("=")[0] in HARMLESS_IN_A_QUERY]
    return f"{address}?{'&'.join(kept)}" if kept else address
