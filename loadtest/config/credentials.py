"""Keys: where they come from, and keeping them out of everything that is written or shown."""

import base64
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from loadtest.config.settings import Flags, Settings
from servers.errors import SetupError

HIDDEN = "***"
_SECRET_NAME = r"[\w-]*(?:key|token(?!s|izer)|secret|password|auth|cookie|sig)[\w-]*"
_VARIABLE = re.compile(r"\$\{(\w+)\}")
# Hiding a placeholder key such as "x" would garble every message.
_SHORTEST_SECRET = 6


@dataclass(frozen=True)
class Credentials:
    headers: dict[str, str]
    secrets: tuple[str, ...]

    def redact(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, HIDDEN)
        return text


def read_credentials(settings: Settings) -> Credentials:
    """The headers for the server under test, from this process's own environment."""
    key = os.environ.get(settings.api_key_env or "OPENAI_API_KEY", "").strip()
    if settings.api_key_env and not key:
        # The text is not echoed: people paste the key itself here.
        raise SetupError(
            "--api-key-env takes the name of a variable that holds the key, and that variable is "
            "not set. Export it wherever the master and each worker run."
        )
    headers = {"authorization": f"Bearer {key}"} if key else {}
    secrets = [key, os.environ.get("HF_TOKEN", ""), *_argument_secrets(settings.server_args)]
    for url in filter(
        None, [settings.host, settings.server_metrics_url, *settings.gpu_metrics_url]
    ):
        secrets += _url_secrets(url)
    if (parts := urlsplit(full_url(settings.host or ""))).username:
        pair = unquote(f"{parts.username}:{parts.password or ''}")
        secrets.append(token := base64.b64encode(pair.encode()).decode())
        headers["authorization"] = f"Basic {token}"
    for name, template in settings.header.items():
        secrets += [_variable(match) for match in _VARIABLE.finditer(template)]
        headers[name.lower()] = value = _VARIABLE.sub(_variable, template)
        if re.fullmatch(_SECRET_NAME, name, re.I):
            secrets += [value, value.rpartition(" ")[2]]
    if not all(value.isascii() and value.isprintable() for value in headers.values()):
        raise SetupError("The key holds a line break or a non-ASCII letter. Export it again.")
    long_enough = {secret for secret in secrets if len(secret) >= _SHORTEST_SECRET}
    return Credentials(headers, tuple(sorted(long_enough, key=len, reverse=True)))


def full_url(url: str) -> str:
    url = url if "://" in url else f"http://{url}"
    try:
        _ = urlsplit(url).port
    except ValueError:
        raise SetupError(
            "An address is malformed. Write it as http://HOST:PORT, with an IPv6 host in brackets."
        ) from None
    return url


def public_url(url: str) -> str:
    """The address without its user, password and query."""
    return re.sub(r"^(\w+://)?[^/]*@", r"\1", url).partition("?")[0]


def public_flags(flags: Flags, credentials: Credentials) -> dict[str, str]:
    """The flags as a run folder may keep them."""
    shown = {name: text for name, text in flags.items() if name != "out"}
    for name in shown.keys() & {"host", "server-metrics-url", "gpu-metrics-url"}:
        shown[name] = ",".join(public_url(url.strip()) for url in shown[name].split(","))
    if "header" in shown:
        shown["header"] = re.sub(r"(?m):(?!.*\$\{).*$", f": {HIDDEN}", shown["header"])
    if "extra-body" in shown:
        field = rf'("{_SECRET_NAME}"\s*:\s*)"(?:[^"\\]|\\.)*"'
        shown["extra-body"] = re.sub(field, rf'\1"{HIDDEN}"', shown["extra-body"], flags=re.I)
    may_hold_keys = {"host", "header", "extra-body", "server-args"}
    return {
        n: credentials.redact(text) if n in may_hold_keys else text for n, text in shown.items()
    }


def _variable(match: re.Match[str]) -> str:
    if match[1] not in os.environ:
        raise SetupError(f"--header uses the variable {match[1]}, which is not set. Export it.")
    return os.environ[match[1]].strip()


def _url_secrets(url: str) -> list[str]:
    parts = urlsplit(full_url(url))
    found = [unquote(parts.password or parts.username or "")]
    found += [v for name, v in parse_qsl(parts.query) if re.fullmatch(_SECRET_NAME, name, re.I)]
    return found + [quote(secret, safe="") for secret in found]


def _argument_secrets(arguments: Iterable[str]) -> list[str]:
    return re.findall(rf"--{_SECRET_NAME}[= ](?!--)(\S+)", " ".join(arguments))
