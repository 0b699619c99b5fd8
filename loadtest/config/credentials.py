"""Keys: where they come from, and keeping them out of everything that is written or shown."""

import base64
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from urllib.parse import parse_qsl, quote, unquote, urlsplit

from loadtest.config.settings import Flags, Settings
from servers.errors import SetupError

HIDDEN = "***"
_SECRET_NAME = r"[\w-]*(?:key|token(?!s|izer)|secret|passw|credential|auth|cookie|sig)[\w-]*"
_VARIABLE = re.compile(r"\$\{(\w+)\}")
# Hiding a placeholder key such as "x" would garble every message.
_SHORTEST_SECRET = 6
_SHORTEST_PIECE = 10  # of a secret that was cut short; less could be an ordinary word


@dataclass(frozen=True)
class Credentials:
    headers: dict[str, str]
    secrets: tuple[str, ...]

    def redact(self, text: str) -> str:
        """Also hides a secret's start, where a message was cut short in the middle of it."""
        for secret in self.secrets:
            text = text.replace(secret, HIDDEN)
            at = text.rfind(secret[:_SHORTEST_PIECE])
            if at >= 0 and secret.startswith(text[at:].rstrip(".…'\"")):
                text = text[:at] + HIDDEN
        return text

    def including(self, secrets: Iterable[str]) -> "Credentials":
        """Each secret is also known as JSON and as an address would spell it."""
        spellings = {
            spelling
            for secret in (*self.secrets, *secrets)
            if len(secret) >= _SHORTEST_SECRET
            for spelling in (secret, quote(secret, safe=""), json.dumps(secret)[1:-1])
        }
        return Credentials(self.headers, tuple(sorted(spellings, key=len, reverse=True)))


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
    secrets += _field_secrets(settings.extra_body)
    pages = [*settings.server_metrics_url, *settings.gpu_metrics_url]
    for url in filter(None, [settings.host, *pages]):
        secrets += _url_secrets(url)
    if (parts := urlsplit(full_url(settings.host or ""))).username:
        pair = unquote(f"{parts.username}:{parts.password or ''}")
        secrets.append(token := base64.b64encode(pair.encode()).decode())
        headers["authorization"] = f"Basic {token}"
    for name, template in settings.header.items():
        secrets += [_variable(match) for match in _VARIABLE.finditer(template)]
        headers[name.lower()] = value = _VARIABLE.sub(_variable, template)
        # Any header may be a key, whatever its name.
        secrets += [value, *header_secrets({name: value})]
    if not all(value.isascii() and value.isprintable() for value in headers.values()):
        raise SetupError("The key holds a line break or a non-ASCII letter. Export it again.")
    return Credentials(headers, ()).including(secrets)


def header_secrets(headers: Mapping[str, str]) -> list[str]:
    """The keys in headers that are named as keys are: `Bearer KEY`, or `session=KEY; a=b`."""
    values = [str(value) for name, value in headers.items() if _is_secret_name(name)]
    pairs = [pair.strip() for value in values for pair in value.split(";")]
    return values + [re.sub(r"^\w+ |^[\w-]+=(?=[^=])", "", pair) for pair in pairs]


def _is_secret_name(name: str) -> bool:
    return bool(re.fullmatch(_SECRET_NAME, name, re.I))


def _field_secrets(value: object, secret: bool = False) -> Iterator[str]:
    """The texts in a JSON value that stand, at any depth, under a name such as `api_key`."""
    if isinstance(value, Mapping):
        for name, inner in value.items():
            yield from _field_secrets(inner, secret or _is_secret_name(name))
    elif isinstance(value, list):
        for inner in value:
            yield from _field_secrets(inner, secret)
    elif secret and isinstance(value, str):
        yield value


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
    # A query's key goes by any name: Azure Functions calls it `code`.
    in_query = [value for name, value in parse_qsl(parts.query) if name != "api-version"]
    return [unquote(parts.password or parts.username or ""), *in_query]


def _argument_secrets(arguments: Iterable[str]) -> list[str]:
    return re.findall(rf"--{_SECRET_NAME}[= ](?!--)(\S+)", " ".join(arguments))
