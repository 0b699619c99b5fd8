"""The grammar of --target: a name, and then the flags of that address.

    --target 'embed --host http://10.0.0.2:8000 --price-per-hour 0.4 rerank --host http://10.0.0.3'

A name may be the address itself. The run's own flags of these kinds belong to its own --host, and
no other target inherits them: a key, above all, has one owner.
"""

import shlex
from collections.abc import Mapping

from loadtest.config.urls import public_url

OF_ONE_ADDRESS = (
    *("host", "server", "model", "model-alias", "launch", "server-args", "server-python"),
    *("server-pid", "server-metrics-url", "gpus", "gpu-metrics-url", "provider", "precision"),
    *("api-key-env", "header", "extra-body", "tested-replicas", "price-per-hour"),
)
# Of these three more, a target has the run's, unless it gives its own.
TARGET_FLAGS = (*OF_ONE_ADDRESS, "ca-file", "endpoint", "start-timeout")
_ADDED_UP = {"header": "\n", "server-args": " "}
_FORM = "a name and then its flags, such as 'ranker --host URL --price-per-hour 0.5'"

Targets = dict[str, dict[str, str]]


def parse_targets(text: str) -> Targets:
    """Each one's flags, as text. A name that comes again gains more."""
    targets: Targets = {}
    flags: dict[str, str] | None = None
    try:
        words = iter(shlex.split(text))
    except ValueError:
        raise ValueError(f"{_FORM}, with its quotes closed") from None
    for word in words:
        name, equals, value = word.removeprefix("--").partition("=")
        if not word.startswith("-"):
            flags = targets.setdefault(name_of(word), {})
            flags |= whole_address(word)
        elif name not in TARGET_FLAGS:
            raise ValueError(f"only the flags {', '.join(TARGET_FLAGS)}")
        elif flags is None or not (value := value if equals else next(words, "")):
            raise ValueError(_FORM)
        elif name in flags and name in _ADDED_UP:
            flags[name] += _ADDED_UP[name] + value
        else:
            flags[name] = value
    return targets


def targets_text(targets: Mapping[str, Mapping[str, str]]) -> str:
    """What `parse_targets` reads as these."""
    words = []
    for name, flags in targets.items():
        words.append(name)
        for flag, text in flags.items():
            for part in text.split("\n") if flag == "header" else [text]:
                words += [f"--{flag}", part]
    return shlex.join(words)


def whole_address(host: str) -> dict[str, str]:
    """The --host of a target that is known by its address, if its name leaves some of that out."""
    return {"host": host} if name_of(host) != host else {}


def is_address(host: str) -> bool:
    """As against a target's name."""
    return any(sign in host for sign in ":/.") or host == "localhost"


def name_of(host: str) -> str:
    """The name under which an address is shown and stored. It holds no key."""
    return public_url(host.strip()).rstrip("/")
