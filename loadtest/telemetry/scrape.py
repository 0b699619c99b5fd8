"""Fetches one metrics page: from the address given, with no proxy and no redirect."""

import base64
import functools
import http.client
import ssl
import time
from collections.abc import Callable, Mapping
from contextlib import closing
from urllib.parse import unquote, urlsplit

from loadtest.config.urls import full_url
from loadtest.telemetry.reading import Reading, failure

_TIMEOUT_S = 3.0
_LARGEST_BYTES = 16 * 2**20


class _BadPage(Exception):
    pass


def page_name(url: str) -> str:
    """Only the host and port, because any other part of a URL may hold a key."""
    return f"The metrics page at {_address(url)}"


def scrape(
    url: str, headers: Mapping[str, str], ca_file: str | None, read: Callable[[str], Reading]
) -> Reading:
    """What `read` makes of the page, or a failure that quotes nothing secret."""
    try:
        page = _fetch(url, headers, ca_file)
    except _BadPage as error:
        reading = failure(str(error))
    except TimeoutError:
        reading = Reading(problems=["is slow to answer"], failed=True, late=True)
    except ssl.SSLCertVerificationError as error:
        reading = failure(f"has a certificate that is not trusted: {error.verify_message}")
    except OSError as error:
        reading = failure(f"cannot be read: {error.strerror or 'connection lost'}")
    except (ValueError, http.client.InvalidURL):
        reading = failure("has a URL or header that is not valid")
    except http.client.HTTPException:
        reading = failure("sent a broken reply")
    else:
        reading = read(page)
    reading.problems = [f"{page_name(url)} {problem}" for problem in reading.problems]
    return reading


def _fetch(url: str, headers: Mapping[str, str], ca_file: str | None) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise _BadPage("needs a URL that starts with http:// or https://")
    connection = (
        http.client.HTTPSConnection(_address(url), timeout=_TIMEOUT_S, context=_trust(ca_file))
        if parts.scheme == "https"
        else http.client.HTTPConnection(_address(url), timeout=_TIMEOUT_S)
    )
    sent = {name.title(): value for name, value in headers.items()}
    if parts.username is not None:
        login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        sent["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    target = (parts.path or "/metrics") + (f"?{parts.query}" if parts.query else "")
    deadline = time.monotonic() + _TIMEOUT_S
    with closing(connection):
        connection.request("GET", target, headers=sent)
        with connection.getresponse() as response:
            return _body(response, deadline).decode(errors="replace")


def _address(url: str) -> str:
    return urlsplit(full_url(url)).netloc.rpartition("@")[2]


def _body(response: http.client.HTTPResponse, deadline: float) -> bytearray:
    if response.status != 200:
        note = ", a redirect, which is not followed" if 300 <= response.status < 400 else ""
        raise _BadPage(f"answered {response.status}{note}")
    body = bytearray()
    while chunk := response.read1(2**18):
        body += chunk
        if len(body) > _LARGEST_BYTES:
            raise _BadPage(f"is larger than {_LARGEST_BYTES // 2**20} MiB")
        if time.monotonic() > deadline:
            raise TimeoutError
    if response.length:  # Half a page would give half a sum, or half a number.
        raise _BadPage("was cut short")
    return body


@functools.cache
def _trust(ca_file: str | None) -> ssl.SSLContext:
    return ssl.create_default_context(cafile=ca_file)
