"""What a locustfile and the command line, together, ask for."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from loadtest.config.measures import BUILT_IN, Measure, declared
from loadtest.config.options import LOAD_FLAGS, OPTIONS
from loadtest.config.settings import parse_settings, with_replicas
from loadtest.config.targets import OF_ONE_ADDRESS, is_address, name_of, parse_targets, targets_text
from loadtest.figures.schema import Cost
from loadtest.tasks import route
from loadtest.tasks.registry import combined, rank
from loadtest.tasks.task import Task
from loadtest.workload.patterns import PATTERNS, REPLAY, STEADY, Pattern
from servers.errors import SetupError

_LISTS = ("concurrency", "rate", "input-tokens")
_SYNTHETIC = {"input-tokens", "shared-prefix"}
# These shape a visit, so each class may have its own. Any other flag is the whole run's.
_OF_A_VISIT = {*_SYNTHETIC, "output-tokens", "turns", "think-time", "model", "images-per-request"}


@dataclass(frozen=True, kw_only=True)
class UserClass:
    """What one of a locustfile's classes says of itself."""

    name: str
    tasks: Sequence[Task]
    pattern: str
    defaults: Mapping[str, object]
    host: str | None = None
    unit: str | None = None
    measures: Sequence[Measure] = ()


@dataclass(frozen=True, kw_only=True)
class Code:
    """What is known of the locustfile itself, and of the words that were given for it."""

    members: Collection[str] | None = None  # the attributes that its source names
    measured: Sequence[str] = ()  # the names that it gives to `self.measure()`
    names_hosts: bool = False  # whether any call has a `host=`, which only a trial visit can show
    files: Callable[[], list[str]] = list  # its modules, and what they have read so far
    chosen: Sequence[str] = ()  # the classes that the command line names
    # Flags that it adds to Locust's, each with its words. Those with text in them may be keys.
    options: Mapping[str, list[str]] = field(default_factory=dict)
    withheld: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Scenario:
    file: str
    task: Task  # all its tasks as one
    tasks: dict[str, Task]  # and each by name, the leading one first
    measures: list[Measure]  # theirs, and then its own
    unit_cost: str | None  # if the scenario names one
    pattern: Pattern
    flags: dict[str, str]
    # For each class by name, the defaults that it does not share with all the others.
    own_flags: dict[str, dict[str, str]]
    # For each class and each of its tasks, the target of a call that names none.
    homes: dict[str, dict[str, str]]
    given: Collection[str]  # the flags that the user gave, as against the scenario's defaults
    code: Code

    @property
    def name(self) -> str:
        return Path(self.file).stem

    @property
    def only_chats(self) -> bool:
        """Whether all that it sends is a chat, which can be made new as it is encoded."""
        one_server = not (self.code.names_hosts or "target" in self.flags)
        return one_server and self.task.name == "llm" and "request" not in (self.code.members or ())

    def flags_at(self, target: str, task: str) -> dict[str, str]:
        """The own flags of the first class that sends that there, or that sends it anywhere."""
        senders = [name for name, homes in self.homes.items() if task in homes]
        for name in senders:
            if self.homes[name][task] == target:
                return self.own_flags[name]
        return (
            {n: text for n, text in self.own_flags[senders[0]].items() if n != "model"}
            if senders
            else {}
        )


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
    _take_locusts_flags(flags, users, run_time_s, pattern is STEADY and not has_a_default_load)
    hosts, own = place_classes(classes, flags)
    flags = with_replicas(_take_shared(own) | flags)
    tasks = sorted((task for c in classes for task in c.tasks), key=lambda task: rank(task.name))
    task, settings = combined(tasks), parse_settings(flags)
    measures = _own_measures(classes, code.measured, task)
    if task.unit_cost not in (*Cost.__struct_fields__, *task.measures):
        raise SetupError(f"The task's unit_cost, {task.unit_cost}, is none of its work. Drop it.")
    return Scenario(
        file=file,
        task=task,
        tasks={each.name: each for each in tasks},
        measures=[*task.measures.values(), *measures],
        unit_cost=next((c.unit for c in classes if c.unit), None),
        pattern=REPLAY if "trace" in flags and pattern is STEADY else pattern,
        flags=flags,
        own_flags=own,
        homes={
            name: {
                task: settings.target_at(host) if host else settings.own_name
                for task, host in each.items()
            }
            for name, each in hosts.items()
        },
        given=set(given),
        code=code,
    )


def place_classes(
    classes: Sequence[UserClass], flags: dict[str, str]
) -> tuple[dict[str, dict[str, str | None]], dict[str, dict[str, str]]]:
    """Each class's host for each of its tasks, and its defaults. Their addresses go into `flags`.

    As in Locust, a host that the classes share is the run's own, and --host replaces it. Any other
    is a target, which takes the class's defaults for the flags of one address.
    """
    stated, given = [c.host for c in classes if c.host], flags.get("host") or flags.get("launch")
    shared = len(set(map(name_of, stated))) == 1 and is_address(stated[0])
    if shared and not given:
        flags["host"] = stated[0]
    shared = shared and (not given or len(stated) == len(classes))
    settings = parse_settings({n: flags[n] for n in ("host", "launch", "target") if flags.get(n)})
    places = {c.name: settings.target_at(c.host) for c in classes if c.host and not shared}
    places = {name: place for name, place in places.items() if place != settings.own_name}
    targets = parse_targets(flags.get("target", ""))
    own = {c.name: _defaults_left(c, flags, c.name in places) for c in classes}
    for place in dict.fromkeys(places.values()):
        there, target = (
            [c for c in classes if places.get(c.name) == place],
            targets.setdefault(place, {}),
        )
        if is_address(place):
            target.setdefault("host", there[0].host or place)
        of_address = {
            c.name: {
                n: text
                for n in OF_ONE_ADDRESS
                if (text := own[c.name].pop(n, "")) and n not in target
            }
            for c in there
        }
        target |= _take_shared(of_address)
        for name, left in of_address.items():
            own[name] |= left
    hosts = {c.name: {t.name: places.get(c.name) for t in (*c.tasks, route.TASK)} for c in classes}
    # With no address at all, each protocol gets its own bundled server.
    at_home = [(c, t) for c in classes for t in c.tasks if t.protocol and c.name not in places]
    leading = min((task for _, task in at_home), key=lambda task: rank(task.name), default=None)
    for c, task in at_home if not (settings.host or settings.launch) else ():
        if leading and task.protocol != leading.protocol and (server := task.bundled_server):
            hosts[c.name][task.name] = server
            targets.setdefault(server, {}).setdefault("launch", server)
    if targets:
        flags["target"] = targets_text(targets)
    return hosts, own


def _own_measures(classes: Sequence[UserClass], named: Sequence[str], task: Task) -> list[Measure]:
    """A number is work if it is the `unit`, and a latency if its name ends in _ms."""
    units = {c.unit for c in classes if c.unit}
    found = {name: Measure(name) for name in named} | {
        m.name: m for c in classes for m in c.measures
    }
    if len(units) > 1 or not units <= found.keys():
        raise SetupError(
            f"The scenario's unit is {' and '.join(sorted(units))}. A run has one, and it is a "
            'name that self.measure() is given, as in unit = "pages" and self.measure(pages=3).'
        )
    measures = []
    for name, measure in found.items():
        if name.lower().removesuffix("_ms") in BUILT_IN or name in task.measures:
            raise SetupError(f"The run already measures {name}. Give yours another name.")
        kind = "work" if name in units else "latency" if name.endswith("_ms") else measure.kind
        try:
            measures.append(replace(declared(measure, kind), of="visit"))
        except ValueError as error:
            raise SetupError(f"The scenario's measure {error}.") from None
    return sorted(measures, key=lambda measure: measure.name in units)


def _pattern(classes: Sequence[UserClass]) -> Pattern:
    named = {c.pattern for c in classes} - {STEADY.name} or {STEADY.name}
    if len(named) > 1 or not named <= PATTERNS.keys():
        raise SetupError(f"A scenario has one pattern, of: {', '.join(PATTERNS)}.")
    return PATTERNS[named.pop()]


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


def _defaults_left(user_class: UserClass, flags: Mapping[str, str], away: bool) -> dict[str, str]:
    """Those that the command line has not replaced, by the same flag or one that does its job."""
    if unknown := sorted(user_class.defaults.keys() - OPTIONS.keys()):
        raise SetupError(f"The scenario's defaults name '{unknown[0]}', which is not a flag.")
    replaced = {
        name for name, text in flags.items() if text and not (away and name in OF_ONE_ADDRESS)
    }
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
