"""Getting from one target's flags to a checked server: launch it, and let a task try it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

from loadtest.config.credentials import Credentials
from loadtest.config.settings import Settings
from loadtest.config.urls import public_url
from loadtest.engine.pages import sources_of
from loadtest.engine.trials import ServerTrials
from loadtest.runs import folder
from loadtest.runs.records import SETUP_STAGE, Server
from loadtest.tasks.rows_sent import refuse_changed_rows
from loadtest.tasks.task import Inputs, Job, Say, Task
from loadtest.telemetry.sampler import Sources
from loadtest.transport.link import ServerLink
from loadtest.workload.prompts import Calibration, Deck, Writer
from loadtest.workload.trace import Trace
from servers import registry
from servers.adapter import Adapter
from servers.errors import SetupError
from servers.launch import start as launch

# For a service of the user's own, about which nothing is known.
_PLAIN_SERVICE = Adapter(name="http", protocol="http", ready_path="/")


@dataclass(frozen=True, kw_only=True)
class Setup:
    """A server that is known to work, and all that was learnt on the way."""

    url: str
    task: Task  # that checked it
    job: Job
    server: Server
    adapter: Adapter
    starts: list[launch.Running]  # if it was launched. The last is running
    credentials: Credentials
    link: ServerLink
    trials: ServerTrials
    sources: Sources
    warnings: list[str]


@dataclass(frozen=True, kw_only=True)
class Workbench:
    """What the checks of all a run's targets share."""

    appender: folder.Appender
    cleanup: ExitStack
    say: Say
    nonce: int  # what makes this run's prompts new to the server
    salts: bool  # whether a salt can do that


def set_up(
    task: Task,
    settings: Settings,
    credentials: Credentials,
    inputs: Inputs,
    trace: Trace | None,
    bench: Workbench,
    *,
    first_of_its_task: bool,
    starts: Sequence[launch.Running] = (),
) -> Setup:
    """`starts` are those of an earlier check, whose server is kept."""
    path, nonce, say, cleanup = bench.appender.path, bench.nonce, bench.say, bench.cleanup
    if settings.server_pid and not psutil.pid_exists(settings.server_pid):
        raise SetupError(
            f"--server-pid: there is no process {settings.server_pid} on this machine."
        )

    deck = Deck(inputs.rows, nonce, 0, 1) if inputs.rows else None

    def trials_of(url: str) -> tuple[ServerLink, ServerTrials]:
        link = ServerLink(url, settings, credentials, partial(bench.appender.add, folder.REQUESTS))
        cleanup.callback(link.close)
        writer = Writer(nonce, SETUP_STAGE, 0, Calibration())
        trials = ServerTrials(
            link,
            url,
            settings,
            credentials,
            writer=writer,
            deck=deck,
            salt=f"{nonce:x}" if bench.salts else None,
            first_of_its_task=first_of_its_task,
            folder=path,
            say=say,
        )
        return link, trials

    adapter = _named_adapter(task, settings)
    starts, cold_start_cached = list(starts), None
    if adapter and not (settings.host or starts):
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

    say(f"Checking the server at {public_url(url)}")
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
    return Setup(
        url=url,
        task=task,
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
        starts=starts,
        credentials=credentials,
        link=link,
        trials=trials,
        sources=sources,
        warnings=[redact(w) for w in (*checked.warnings, *page_warnings)],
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
