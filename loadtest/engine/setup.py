"""Getting from flags to a checked server: read the files, launch, and let the task try it."""

import secrets
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import psutil

from loadtest.config.credentials import Credentials
from loadtest.config.settings import Settings, parse_settings
from loadtest.config.urls import public_url
from loadtest.engine.link import Connect, Link
from loadtest.engine.pages import sources_of
from loadtest.engine.scenario import Scenario
from loadtest.engine.trials import ServerTrials
from loadtest.runs import folder
from loadtest.runs.digests import digests
from loadtest.runs.records import SETUP_STAGE, Server
from loadtest.tasks.rows_sent import as_sent, refuse_changed_rows
from loadtest.tasks.task import Job, Say, Task
from loadtest.telemetry.sampler import Sources
from loadtest.workload.prompts import Calibration, Deck, Writer
from loadtest.workload.trace import read_trace
from servers import registry
from servers.adapter import Adapter
from servers.errors import SetupError
from servers.launch import start as launch

_NONCE_BITS = 48
# For a service of the user's own, about which nothing is known.
_PLAIN_SERVICE = Adapter(name="http", protocol="http", ready_path="/")


@dataclass(frozen=True, kw_only=True)
class Setup:
    """A server that is known to work, and all that was learnt on the way."""

    url: str
    job: Job
    server: Server
    adapter: Adapter
    launched: launch.Running | None
    link: Link
    trials: ServerTrials
    sources: Sources
    warnings: list[str]
    digests: dict[str, str]
    nonce: int  # what makes this run's prompts new to the server


def set_up(
    scenario: Scenario,
    settings: Settings,
    credentials: Credentials,
    *,
    appender: folder.Appender,
    connect: Connect,
    cleanup: ExitStack,
    say: Say,
) -> Setup:
    task, path, nonce = scenario.task, appender.path, secrets.randbits(_NONCE_BITS)
    # The check is made as the class that leads would send.
    settings = parse_settings({**settings.flags, **scenario.own_flags[scenario.leading_class]})
    # The user's files are read first, since a server can take minutes to start.
    inputs = as_sent(task.read_inputs(settings, say), settings, scenario.code.members)
    refuse_changed_rows(inputs.row_counts, inputs.warnings, settings)
    trace = read_trace(settings.trace) if settings.trace else None
    if settings.server_pid and not psutil.pid_exists(settings.server_pid):
        raise SetupError(
            f"--server-pid: there is no process {settings.server_pid} on this machine."
        )

    deck = Deck(inputs.rows, nonce, 0, 1) if inputs.rows else None

    def trials_of(url: str) -> tuple[Link, ServerTrials]:
        link = connect(url, settings, credentials, lambda r: appender.add(folder.REQUESTS, r))
        cleanup.callback(link.close)
        writer = Writer(nonce, SETUP_STAGE, 0, Calibration())
        trials = ServerTrials(
            link,
            url,
            settings,
            credentials,
            writer=writer,
            deck=deck,
            salt=f"{nonce:x}" if scenario.only_chats else None,
            folder=path,
            say=say,
        )
        return link, trials

    adapter = _named_adapter(task, settings)
    starts: list[launch.Running] = []
    cold_start_cached = None
    if adapter and not settings.host:
        start = _starter(adapter, settings, credentials, inputs.calibration_images, path)
        say(f"Starting {adapter.name}")
        starts.append(start(cleanup))
        if task.times_a_warm_start:
            cold_start_cached = adapter.describe(trials_of(starts[0].url)[1].get, "").cache_was_full
            say(f"Starting {adapter.name} again, to time a warm start")
            starts[0].stop()
            starts.append(start(cleanup))
    launched = starts[-1] if starts else None
    url = launched.url if launched else settings.host or ""

    say("Checking the server")
    link, trials = trials_of(url)
    trials.reach(task.first_path)
    if not adapter:
        adapter = registry.detect(trials.get, task.protocol) if task.protocol else _PLAIN_SERVICE
    trials.adapter = adapter
    checked = task.check(trials, settings, inputs, trace)
    refuse_changed_rows(checked.rows, checked.warnings, settings)
    facts, redact = checked.server, credentials.redact
    sources, page_warnings = sources_of(settings, adapter, link, url, credentials, checked)
    sources.pid = launched.pid if launched else settings.server_pid
    read = [*inputs.rows.blocks, *([checked.replay.rows] if checked.replay else [])]
    return Setup(
        url=url,
        job=Job(settings=settings, inputs=inputs, checked=checked),
        server=Server(
            adapter=adapter.name,
            model=checked.model,
            answers_as=checked.answers_as and redact(checked.answers_as),
            simulated=adapter.simulated,
            cold_start_s=starts[0].cold_start_s if starts else None,
            warm_start_s=starts[1].cold_start_s if starts[1:] else None,
            cold_start_cached=cold_start_cached,
            url=public_url(url),
            first_request_ms=checked.first_request_ms,
            version=facts.version and redact(facts.version),
            provider=facts.provider,
            precision=facts.precision,
            context_tokens=facts.context_tokens,
            settings=dict(facts.settings),
            caches_replies=facts.caches_replies,
            flags=dict(facts.flags),
            addresses=link.addresses,
        ),
        adapter=adapter,
        launched=launched,
        link=link,
        trials=trials,
        sources=sources,
        nonce=nonce,
        warnings=[redact(w) for w in (*inputs.warnings, *checked.warnings, *page_warnings)],
        digests=digests(
            scenario.file, settings.flags, (image.path for image in inputs.images), read
        ),
    )


def _named_adapter(task: Task, settings: Settings) -> Adapter | None:
    """None leaves a running server to be recognised."""
    name = settings.server if settings.host else settings.launch or task.bundled_server
    if not (name or settings.host):
        raise SetupError("This scenario has no bundled server. Give --host, or --launch.")
    adapter = registry.find(name) if name else None
    if adapter and task.protocol not in (None, adapter.protocol):
        raise SetupError(f"{adapter.name} cannot serve a {task.name} scenario. Choose another.")
    return adapter


def _starter(
    adapter: Adapter,
    settings: Settings,
    credentials: Credentials,
    calibration_images: list[str],
    path: Path,
) -> Callable[[ExitStack], launch.Running]:
    def start(cleanup: ExitStack) -> launch.Running:
        running = launch.start(
            adapter,
            model=settings.model,
            python=settings.server_python,
            args=settings.server_args,
            provider=settings.provider,
            precision=settings.precision,
            calibration_images=calibration_images,
            log=path / folder.SERVER_LOG,
            secrets=credentials.secrets,
            timeout_s=settings.start_timeout,
            headers=credentials.headers,
        )
        cleanup.callback(running.stop)
        return running

    return start
