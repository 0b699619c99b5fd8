"""What the locustfile and the command line, together, ask for."""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from locust.env import Environment

from loadtest.config.options import OPTIONS
from loadtest.swarm.users import BaseUser
from servers.errors import SetupError

_PATTERNS = ("steady", "spike", "soak", "replay")
# Giving any of these sets the load, so a scenario's default for another must stand back.
_LOADS = {"concurrency", "rate", "find-capacity", "trace"}
_LISTS = ("concurrency", "rate", "input-tokens")
_SYNTHETIC = {"input-tokens", "shared-prefix"}


@dataclass(frozen=True, kw_only=True)
class Scenario:
    name: str
    file: str
    kind: str
    pattern: str
    flags: dict[str, str]


def given_flags(options: Namespace) -> dict[str, str]:
    """The flags that were given, as text. The web form sends those left blank as empty text."""
    values: dict[str, Any] = {n: getattr(options, o.field, None) for n, o in OPTIONS.items()}
    values["host"] = options.host
    flags = {}
    for name, value in values.items():
        text = "\n".join(value) if isinstance(value, list) else "true" if value is True else value
        if text and text.strip():
            flags[name] = text.strip()
    return flags


def read_scenario(
    environment: Environment, given: Mapping[str, str], users: int | None, run_time_s: int | None
) -> Scenario:
    """`users` and `run_time_s` are Locust's -u and -t."""
    classes = [c for c in environment.user_classes if issubclass(c, BaseUser)]
    if len(classes) < len(environment.user_classes) or len({c._kind for c in classes}) != 1:
        raise SetupError(
            "A scenario's classes must all be LlmUser, all EmbeddingUser or all VisionUser."
        )
    defaults = {name: str(value) for c in classes for name, value in c.defaults.items()}
    if unknown := sorted(defaults.keys() - OPTIONS.keys()):
        raise SetupError(f"The scenario's defaults name '{unknown[0]}', which is not a flag.")
    if (pattern := classes[0].pattern) not in _PATTERNS:
        raise SetupError(f"A scenario's pattern is one of {', '.join(_PATTERNS)}.")

    flags = dict(given)
    if users is not None:
        if flags.keys() & _LOADS:
            raise SetupError(f"-u and --{min(flags.keys() & _LOADS)} each set the load. Give one.")
        flags["concurrency"] = str(users)
    several = "find-capacity" in flags or any("," in flags.get(name, "") for name in _LISTS)
    if run_time_s and "stage-time" not in flags and not several:
        flags["stage-time"] = f"{run_time_s}s"
        if not (flags | defaults).keys() & _LOADS and pattern == "steady":
            flags["concurrency"] = "1"  # as in Locust
    if flags.keys() & _LOADS:
        defaults = {name: text for name, text in defaults.items() if name not in _LOADS}
    if flags.keys() & {"dataset", "trace"}:
        defaults = {name: text for name, text in defaults.items() if name not in _SYNTHETIC}
    if classes[0].host and not flags.keys() & {"host", "launch"}:
        flags["host"] = classes[0].host
    file = (environment.parsed_locustfiles or ["scenario"])[0]
    return Scenario(
        name=Path(file).stem,
        file=file,
        kind=classes[0]._kind,
        pattern="replay" if "trace" in flags and pattern == "steady" else pattern,
        flags=defaults | flags,
    )
