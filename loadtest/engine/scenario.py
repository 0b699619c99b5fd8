"""What a locustfile and the command line, together, ask for."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import get_args

from loadtest import tasks
from loadtest.config.options import LOAD_FLAGS, OPTIONS
from loadtest.config.urls import public_url
from loadtest.runs.records import Pattern
from servers.errors import SetupError

_LISTS = ("concurrency", "rate", "input-tokens")
_SYNTHETIC = {"input-tokens", "shared-prefix"}
# These shape a visit, so each class may have its own. Any other flag is the whole run's.
_OF_A_VISIT = {*_SYNTHETIC, "output-tokens", "turns", "think-time", "model", "images-per-request"}


@dataclass(frozen=True, kw_only=True)
class UserClass:
    """What one of a locustfile's classes says of itself."""

    name: str
    tasks: Sequence[tasks.Task]
    pattern: str
    defaults: Mapping[str, object]
    host: str | None = None


@dataclass(frozen=True, kw_only=True)
class Code:
    """What is known of the locustfile itself, and of the words that were given for it."""

    members: Collection[str] | None = None  # the attributes that its source names
    files: Callable[[], list[str]] = list  # its modules, and what they have read so far
    chosen: Sequence[str] = ()  # the classes that the command line names
    # Flags that it adds to Locust's, each with its words. Those with text in them may be keys.
    options: Mapping[str, list[str]] = field(default_factory=dict)
    withheld: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Scenario:
    file: str
    task: tasks.Task
    pattern: Pattern
    flags: dict[str, str]
    # For each class by name, the defaults that it does not share with all the others.
    own_flags: dict[str, dict[str, str]]
    leading_class: str  # the first that has the leading task
    given: Collection[str]  # the flags that the user gave, as against the scenario's defaults
    code: Code

    @property
    def name(self) -> str:
        return Path(self.file).stem

    @property
    def only_chats(self) -> bool:
        """Whether all that it sends is a chat, which can be made new as it is encoded."""
        return self.task.name == "llm" and "request" not in (self.code.members or ())


def read_scenario(
    file: str,
    classes: Sequence[UserClass],
    given: Mapping[str, str],
    code: Code,
    users: int | None = None,
    run_time_s: int | None = None,
) -> Scenario:
    """`users` and `run_time_s` are Locust's -u and -t."""
    pattern = _pattern(classes)
    flags = dict(given)
    has_a_default_load = any(c.defaults.keys() & LOAD_FLAGS for c in classes)
    _take_locusts_flags(flags, users, run_time_s, pattern == "steady" and not has_a_default_load)
    given_host = flags.get("host") or flags.get("launch")
    if (host := _one_host(classes, given_host)) and not given_host:
        flags["host"] = host
    if "," in flags.get("server-metrics-url", ""):  # a page for each replica
        flags.setdefault("tested-replicas", str(flags["server-metrics-url"].count(",") + 1))
    _check_one_protocol(classes)
    own = {c.name: _defaults_left(c, flags) for c in classes}
    shared = _take_shared(own)
    task = tasks.combined(task for c in classes for task in c.tasks)
    leading = task.name.partition("+")[0]
    return Scenario(
        file=file,
        task=task,
        pattern="replay" if "trace" in flags and pattern == "steady" else pattern,
        flags=shared | flags,
        own_flags=own,
        given=set(given),
        code=code,
        leading_class=next(c.name for c in classes if leading in [t.name for t in c.tasks]),
    )


def _one_host(classes: Sequence[UserClass], given: str | None) -> str | None:
    """As in Locust, the command line's replaces the one that all classes have."""
    by_host = {host.rstrip("/"): c for c in classes if (host := c.host or given)}
    if len(by_host) > 1:
        each = " and ".join(f"{c.name} has {public_url(host)}" for host, c in by_host.items())
        raise SetupError(
            f"A run loads one host, but {each}. Run each by itself: name its class after the flags."
        )
    return next((c.host for c in classes if c.host), None)


def _check_one_protocol(classes: Sequence[UserClass]) -> None:
    speakers = {t.protocol: f"{c.name} ({t.name})" for c in classes for t in c.tasks if t.protocol}
    if len(speakers) > 1:
        raise SetupError(
            f"{' and '.join(speakers.values())} need different kinds of server, so they cannot "
            "share a run. Put them in separate files, or name one class after the flags."
        )


def _pattern(classes: Sequence[UserClass]) -> Pattern:
    named = {c.pattern for c in classes} - {"steady"} or {"steady"}
    known: list[Pattern] = [p for p in get_args(Pattern) if {p} == named]
    if not known:
        raise SetupError(f"A scenario has one pattern, of: {', '.join(get_args(Pattern))}.")
    return known[0]


def _take_locusts_flags(
    flags: dict[str, str], users: int | None, run_time_s: int | None, needs_a_load: bool
) -> None:
    if users is not None:
        if loads := flags.keys() & LOAD_FLAGS:
            raise SetupError(f"-u and --{min(loads)} each set the load. Give one.")
        flags["concurrency"] = str(users)
    several = flags.keys() & {"find-capacity", "sweep"} or any(
        "," in flags.get(name, "") for name in _LISTS
    )
    if run_time_s and "stage-time" not in flags and not several:
        flags["stage-time"] = f"{run_time_s}s"
        if needs_a_load and not flags.keys() & LOAD_FLAGS:
            flags["concurrency"] = "1"  # as in Locust


def _defaults_left(user_class: UserClass, flags: Mapping[str, str]) -> dict[str, str]:
    """Those that the command line has not replaced, by the same flag or one that does its job."""
    if unknown := sorted(user_class.defaults.keys() - OPTIONS.keys()):
        raise SetupError(f"The scenario's defaults name '{unknown[0]}', which is not a flag.")
    replaced = {name for name, text in flags.items() if text}
    if replaced & {"dataset", "trace"}:
        replaced |= _SYNTHETIC
    if replaced.intersection(LOAD_FLAGS):
        replaced.update(LOAD_FLAGS)
    return {name: str(v) for name, v in user_class.defaults.items() if name not in replaced}


def _take_shared(own: dict[str, dict[str, str]]) -> dict[str, str]:
    """Takes out of `own` the defaults that hold for the whole run, and returns them."""
    shared = {}
    for name in dict.fromkeys(name for flags in own.values() for name in flags):
        texts = {flags.get(name) for flags in own.values()}
        if name in _OF_A_VISIT and len(texts) > 1 and not any("," in (t or "") for t in texts):
            continue
        if len(stated := sorted(text for text in texts if text is not None)) > 1:
            raise SetupError(
                f"The scenario's classes have different defaults for --{name}, and a run has only "
                "one. Make them agree, or give it on the command line."
            )
        shared[name] = stated[0]
        for flags in own.values():
            flags.pop(name, None)
    return shared
