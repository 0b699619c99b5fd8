"""The candidates: every combination of the varied settings, on every server of a candidates file.

The first is the baseline: the server as the command line gives it, or the file's first entry. A
varied setting that the baseline does not name is left to the server's own default there.
"""

import itertools
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from loadtest.config.options import GROUPS, LAUNCH_FLAGS, OPTIONS
from loadtest.config.settings import Flags, parse_settings
from loadtest.config.urls import origin
from loadtest.config.withholding import is_secret_name, withheld_flags
from loadtest.files.problems import shown
from loadtest.files.toml import read_toml
from servers import registry
from servers.adapter import Adapter
from servers.errors import SetupError

# Choosing the next trial weighs every candidate, which takes a moment at this many.
MOST_CANDIDATES = 20_000
TRAFFIC_FLAGS = frozenset(option.name for option in GROUPS["workload"])
_SERVER_FLAGS = frozenset(
    {"host", *(option.name for option in (*GROUPS["server"], *GROUPS["connection"]))}
)
_LAUNCH_ONLY = ("launch", *LAUNCH_FLAGS)
_FILE_KEYS = _SERVER_FLAGS | {"name", "price-per-hour", "tested-replicas"}
_NUMBER = re.compile(r"\d+(\.\d+)?")

Axes = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Candidate:
    settings: Mapping[str, str]  # what sets it apart: its name in the file, and the varied values
    flags: Flags  # for `loadtest run`
    # Where it lies among the others: for each setting, its rank among numbers from 0 to 1, or else
    # its text. A baseline that leaves a setting to the server lies nowhere.
    place: tuple[float | str, ...] | None = None

    @property
    def price(self) -> float:
        """Without prices, every GPU counts as 1."""
        return float(self.flags.get("price-per-hour", 0)) or _gpus(self.flags)


def read_space(flags: Flags, vary: Sequence[str], candidates_file: str | None) -> list[Candidate]:
    servers = _read_servers(candidates_file, flags) if candidates_file else {"": flags}
    axes = _read_axes(vary) if vary or candidates_file else _usual_axes(flags)
    if axes and not any("launch" in server for server in servers.values()):
        raise SetupError("--vary needs --launch NAME, the server to start with each setting.")
    if len(servers) * math.prod(map(len, axes.values())) > MOST_CANDIDATES:
        raise SetupError(f"That makes over {MOST_CANDIDATES:,} candidates. Give fewer values.")

    space = []
    for name, server in servers.items():
        own = {} if "host" in server else axes
        for values in itertools.product(*own.values()):
            space.append(_candidate(name, server, dict(zip(own, values, strict=True)), axes))
    name, first = next(iter(servers.items()))
    baseline = _candidate(name, first, {} if "host" in first else _given(first, axes), axes)
    return [baseline, *(other for other in space if other.settings != baseline.settings)]


def as_launched(candidate: Candidate, in_force: Mapping[str, str]) -> dict[str, str]:
    """What it comes to, with the values that its server had where the launch gave none."""
    flags = {name: text for name, text in candidate.flags.items() if name != "price-per-hour"}
    arguments = shlex.split(flags.pop("server-args", ""))
    names = (word.partition("=")[0] for word in arguments if re.match(r"-\D", word))
    given = {n.removeprefix("--").replace("_", "-"): _value(arguments, n) or "" for n in names}
    return {**in_force, **flags, **given}


def adapter_of(flags: Flags) -> Adapter | None:
    return registry.find(flags["launch"]) if "launch" in flags else None


def _candidate(name: str, server: Flags, values: Mapping[str, str], axes: Axes) -> Candidate:
    flags, adapter = dict(server), adapter_of(server)
    arguments = shlex.split(flags.pop("server-args", ""))
    for setting, value in values.items():
        if setting in OPTIONS:
            flags[setting] = value
        else:
            negated = value == "false" and adapter and adapter.has_negation(setting)
            switch = {"true": [f"--{setting}"], "false": [f"--no-{setting}"] * bool(negated)}
            arguments = _without(_without(arguments, setting), f"no-{setting}")
            arguments += switch.get(value, [f"--{setting}", value])
    if arguments:
        flags["server-args"] = shlex.join(arguments)
    if price := parse_settings(flags).price_per_hour:
        flags["price-per-hour"] = f"{price * _gpus(flags) / _gpus(server):.10g}"
    place = None
    if "host" in server or all(values.get(setting) in axes[setting] for setting in axes):
        ranks = tuple(_rank(values.get(setting), axes[setting]) for setting in axes)
        place = (name, *ranks) if name else ranks
    return Candidate(({"name": name} if name else {}) | dict(values), flags, place)


def _rank(value: str | None, values: Sequence[str]) -> float | str:
    if not all(map(_NUMBER.fullmatch, values)):
        return value or ""
    return values.index(value) / max(len(values) - 1, 1) if value else 0.5


def _gpus(flags: Flags) -> int:
    arguments, adapter = shlex.split(flags.get("server-args", "")), adapter_of(flags)
    counts = (_value(arguments, name) or "" for name in (adapter.gpu_flags if adapter else ()))
    return math.prod(int(count) or 1 for count in counts if count.isdecimal())


def _given(flags: Flags, axes: Axes) -> dict[str, str]:
    """The baseline's own values of the varied settings. No server starts without a model."""
    arguments = shlex.split(flags.get("server-args", ""))
    values = {
        name: flags.get(name) if name in OPTIONS else _value(arguments, name) for name in axes
    }
    if "model" in axes:
        values["model"] = values["model"] or axes["model"][0]
    return {name: value for name, value in values.items() if value}


def _spans(arguments: Sequence[str], name: str) -> list[range]:
    """Where `--name`, `--name VALUE` or `--name=VALUE` stands. Some servers take `_` for `-`."""
    spans = []
    for at, word in enumerate(arguments):
        flag, equals, _ = word.partition("=")
        if flag.replace("_", "-") == (name if name[0] == "-" else f"--{name}").replace("_", "-"):
            alone = equals or at + 1 == len(arguments) or re.match(r"-\D", arguments[at + 1])
            spans.append(range(at, at + (1 if alone else 2)))
    return spans


def _value(arguments: Sequence[str], name: str) -> str | None:
    if not (spans := _spans(arguments, name)):
        return "false" if _spans(arguments, f"no-{name}") else None
    flag, *value = (arguments[at] for at in spans[-1])
    return value[0] if value else flag.partition("=")[2] or "true"


def _without(arguments: Sequence[str], name: str) -> list[str]:
    taken = set(itertools.chain(*_spans(arguments, name)))
    return [word for at, word in enumerate(arguments) if at not in taken]


def _read_axes(vary: Sequence[str]) -> Axes:
    axes: dict[str, list[str]] = {}
    for text in vary:
        name, _, listed = text.partition("=")
        name, values = name.strip().lstrip("-"), _split(listed)
        name = ours if (ours := name.replace("_", "-")) in OPTIONS else name
        if not re.fullmatch(r"\w[\w.-]*", name) or not any(values):
            raise SetupError(f"--vary takes NAME=A,B,C, as in parallel=1,2,4, not {shown(text)}.")
        varies = _SERVER_FLAGS - {"host", "launch", "server-args"} | TRAFFIC_FLAGS
        if name in {*OPTIONS, "host", "port"} - varies:
            raise SetupError(
                f"--vary cannot change --{name}. For servers with their own address, arguments or "
                "price, list them in a file: --candidates FILE."
            )
        for value in filter(None, values):
            if withheld_flags({name: value}) if name in OPTIONS else is_secret_name(name):
                raise SetupError(
                    f"--vary {name} may hold a key, and its values are shown on the tune's page. "
                    "List those servers in a file instead: --candidates FILE."
                )
        switches = (v.lower() if v.lower() in ("true", "false") else v for v in values if v)
        axes[name] = list(dict.fromkeys([*axes.get(name, ()), *switches]))
    for values in axes.values():
        if all(map(_NUMBER.fullmatch, values)):
            values.sort(key=float)
    return axes


def _split(listed: str) -> list[str]:
    """At the commas that are outside any JSON value."""
    values, depth = [""], 0
    for piece in re.findall(r'"(?:[^"\\]|\\.)*"|.', listed, re.S):
        depth += (piece in "[{") - (piece in "]}")
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    if depth:
        raise SetupError("--vary has a JSON value whose brackets are not closed. Put it in quotes.")
    return [value.strip() for value in values]


def _usual_axes(flags: Flags) -> Axes:
    if not (adapter := adapter_of(flags)):
        raise SetupError("tune needs --launch NAME, or a file of servers: --candidates FILE.")
    if not adapter.tuning:
        raise SetupError(f"{adapter.name} has no usual settings to try. Give --vary NAME=A,B,C.")
    return adapter.tuning


def _read_servers(path: str, flags: Flags) -> dict[str, Flags]:
    """Each entry's flags, over those of the command line."""
    document = {key.lower(): value for key, value in read_toml(path).items()}
    entries = document.pop("candidate", None) or document.pop("candidates", None)
    if document or not (isinstance(entries, list) and all(isinstance(e, dict) for e in entries)):
        raise SetupError(f"{path} must hold one [[candidate]] table a server, and nothing else.")
    servers: dict[str, Flags] = {}
    for number, entry in enumerate(entries, 1):
        try:
            own = _entry_flags(entry)
            name = own.pop("name", "").strip() or f"candidate {number}"
            if name in servers:
                raise SetupError(f"the name {shown(name)} is used twice. Give each its own.")
            replaced = _LAUNCH_ONLY if "host" in own else ("host",) if "launch" in own else ()
            servers[name] = _merged({n: t for n, t in flags.items() if n not in replaced}, own)
            settings = parse_settings(servers[name])
            if bool(settings.host) == bool(settings.launch):
                raise SetupError("give it either a host, or a server to launch.")
        except SetupError as error:
            raise SetupError(f"{path}, candidate {number}: {error}") from None
    _check_keys(flags, servers, path)
    if len({"price-per-hour" in server for server in servers.values()}) > 1:
        raise SetupError(f"{path}: only some candidates have a price-per-hour. Give each one.")
    return servers


def _check_keys(flags: Flags, servers: Mapping[str, Flags], path: str) -> None:
    """A key belongs to one origin, so the command line's cannot be for several."""
    origins = {origin(server["host"]) if "host" in server else "" for server in servers.values()}
    headers = parse_settings(flags).header
    keyed = any(is_secret_name(name) for name in headers)
    for name in ["api-key-env"] * ("api-key-env" in flags) + ["header"] * keyed:
        if len(origins) > 1:
            raise SetupError(
                f"--{name} would send one key to every server of {path}. Give it in the entry of "
                "each server that should have it."
            )


def _entry_flags(entry: Mapping[str, object]) -> dict[str, str]:
    flags = {}
    for key, value in entry.items():
        name = key.strip().lstrip("-").replace("_", "-").lower()
        if name not in _FILE_KEYS:
            raise SetupError(
                f"{shown(key)} is not read here. Use name, launch, model, server-args, host, "
                "price-per-hour, or another flag that describes a server."
            )
        items = [str(item) for item in (value if isinstance(value, list) else [value])]
        as_words = name == "server-args" and isinstance(value, list)
        joiner = "\n" if name == "header" else ","
        flags[name] = shlex.join(items) if as_words else joiner.join(items)
    return flags


def _merged(shared: Flags, own: Flags) -> Flags:
    """Arguments and headers add up, as they do when a flag is repeated."""
    flags = {**shared, **own}
    for name in shared.keys() & own.keys() & OPTIONS.keys():
        if joiner := OPTIONS[name].joiner:
            flags[name] = joiner.join((shared[name], own[name]))
    return flags
