"""Getting from flags to a checked server and a job for the workers."""

import secrets
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import psutil

from loadtest.config.credentials import Credentials, full_url, public_url
from loadtest.config.settings import Settings
from loadtest.planning.plan import Plan
from loadtest.runs import folder
from loadtest.runs.records import Server
from loadtest.swarm.kit import Kit
from loadtest.swarm.messages import Job
from loadtest.swarm.probe import Probe
from loadtest.swarm.scenario import Scenario
from loadtest.telemetry.sampler import Sources
from loadtest.workload.dataset import read_dataset
from loadtest.workload.images import bundled_images, read_images
from loadtest.workload.replay import prepare_replay
from loadtest.workload.trace import read_trace
from servers import registry
from servers.adapter import Adapter, Facts
from servers.errors import SetupError
from servers.launch import start as launch

# Workers have no use for these, and they may hold keys.
_MASTER_ONLY = ("server-args", "server-metrics-url", "gpu-metrics-url")
_UNREADABLE_LISTED = 20
_IMAGES_FOR_ACCURACY = 50


@dataclass(frozen=True, kw_only=True)
class Setup:
    job: Job
    server: Server
    adapter: Adapter
    plan: Plan
    kit: Kit
    probe: Probe
    appender: folder.Appender
    sources: Sources
    launched: launch.Running | None
    warnings: list[str]


def set_up(
    scenario: Scenario,
    settings: Settings,
    credentials: Credentials,
    path: Path,
    cleanup: ExitStack,
    say: Callable[[str], None],
) -> Setup:
    """The user's files are read first, since a server can take minutes to start."""
    flags = {name: text for name, text in settings.flags.items() if name not in _MASTER_ONLY}
    seed = secrets.randbelow(10**12) if settings.seed is None else settings.seed
    job = Job(flags=flags, kind=scenario.kind, url=settings.host or "", seed=seed)
    warnings = _read_inputs(job, settings, say)
    trace = read_trace(settings.trace) if settings.trace else None
    _check_pid(settings.server_pid)

    protocol = "oip" if scenario.kind == "vision" else "openai"
    bundled = "onnx" if protocol == "oip" else "simulator"
    name = settings.server if settings.host else settings.launch or bundled
    adapter = registry.find(name) if name else None
    if adapter and adapter.protocol != protocol:
        raise SetupError(f"{adapter.name} cannot serve a {scenario.kind} scenario. Choose another.")
    launched, starts_s = None, []
    if adapter and not settings.host:
        # A vision server starts twice: its second start finds its model and engine caches warm.
        for again in [False, True][: 1 + (protocol == "oip")]:
            say(f"Starting {adapter.name}{' again, to time a warm start' if again else ''}")
            if launched:
                launched.stop()
            launched = _launch(adapter, job, settings, credentials, path)
            cleanup.callback(launched.stop)
            starts_s.append(launched.cold_start_s)
            job.url = launched.url

    say("Checking the server")
    kit = Kit(job)
    cleanup.callback(kit.client.close)
    appender = folder.Appender(path)
    cleanup.callback(appender.close)
    probe = Probe(kit, lambda record: appender.add(folder.REQUESTS, record))
    with kit.clock:
        probe.reach("/v2" if protocol == "oip" else "/v1/models")
        adapter = adapter or registry.detect(probe.get, protocol)
        if protocol == "oip":
            request_s = probe.check_vision()
            facts = adapter.describe(probe.get, job.model)
        else:
            probe.choose_model(launched is not None)
            facts = adapter.describe(probe.get, job.model)
            if trace:
                limits = settings.speed_up, settings.stage_time, facts.context_tokens
                job.replay, left_out = prepare_replay(trace, *limits)
                warnings += [*trace.warnings, *left_out]
            request_s = probe.check_text(facts.context_tokens)
    request_s = max(request_s, 0.001)
    warnings += _precision_warnings(facts, settings)
    turns = settings.turns if "turns" in settings.flags else 1
    job.visit_s = turns * request_s + (turns - 1) * settings.think_time

    plan = Plan(
        settings=settings,
        pattern=scenario.pattern,
        synthetic=protocol == "openai" and not (job.rows or job.replay),
        generates=scenario.kind == "llm" and not job.replay,
        request_s=request_s,
        visit_s=job.visit_s,
        trace_rows=job.replay.count if job.replay else 0,
        trace_s=job.replay.seconds if job.replay else 0,
    )
    plan.fixed_stages()  # for its refusals
    own_page = kit.client.url_of(adapter.metrics_path) if adapter.metrics_path else None
    return Setup(
        job=job,
        server=Server(
            adapter=adapter.name,
            model=job.model,
            simulated=adapter.simulated,
            cold_start_s=starts_s[0] if starts_s else None,
            warm_start_s=starts_s[1] if starts_s[1:] else None,
            url=public_url(job.url),
            first_request_ms=probe.first_request_ms,
            version=facts.version,
            provider=facts.provider,
            precision=facts.precision,
            context_tokens=facts.context_tokens,
        ),
        adapter=adapter,
        plan=plan,
        kit=kit,
        probe=probe,
        appender=appender,
        sources=_sources(settings, credentials, adapter, job, own_page, launched),
        launched=launched,
        warnings=[*warnings, *probe.warnings],
    )


def _read_inputs(job: Job, settings: Settings, say: Callable[[str], None]) -> list[str]:
    warnings = []
    vision = job.kind == "vision"
    if settings.dataset and not vision:
        dataset = read_dataset(settings.dataset)
        job.rows, warnings = dataset.rows, list(dataset.warnings)
    if vision or settings.images or (job.kind == "llm" and settings.images_per_request):
        path = settings.dataset if vision else settings.images
        found = read_images(path) if path else bundled_images()
        job.images = found.images
        warnings += found.warnings
        for problem in found.unreadable:
            say(f"Unreadable, and left out: {problem}")
        if found.unreadable:
            listed = "; ".join(found.unreadable[:_UNREADABLE_LISTED])
            warnings.append(f"{len(found.unreadable):,} unreadable images were left out: {listed}")
        labelled = sum(image.label is not None for image in job.images)
        if vision and 0 < labelled < _IMAGES_FOR_ACCURACY:
            warnings.append(
                f"Accuracy rests on {labelled} labelled images, sent again and again. It shows "
                "that answers hold under load, not how good the model is; give more with --dataset."
            )
        if not vision:
            warnings.append(
                f"The requests draw on {len(job.images):,} images. A server that caches images "
                "answers repeats faster than new ones; give more with --images."
            )
    return warnings


def _precision_warnings(facts: Facts, settings: Settings) -> list[str]:
    if settings.precision == "int8" and not settings.dataset:
        return ["INT8 was calibrated on the few bundled photos. Give your own with --dataset."]
    if (facts.precision, facts.provider) == ("fp16", "cpu"):
        return ["FP16 on a CPU shows its answers, but not the speed that it has on a GPU."]
    return []


def _check_pid(pid: int | None) -> None:
    if pid and not psutil.pid_exists(pid):
        raise SetupError(f"--server-pid: there is no process {pid} on this machine.")


def _launch(
    adapter: Adapter, job: Job, settings: Settings, credentials: Credentials, path: Path
) -> launch.Running:
    return launch.start(
        adapter,
        model=settings.model,
        python=settings.server_python,
        args=settings.server_args,
        provider=settings.provider,
        precision=settings.precision,
        calibration_images=[i.path for i in job.images]
        if job.kind == "vision" and settings.dataset
        else [],
        log=path / folder.SERVER_LOG,
        secrets=credentials.secrets,
        timeout_s=settings.start_timeout,
        headers=credentials.headers,
    )


def _sources(
    settings: Settings,
    credentials: Credentials,
    adapter: Adapter,
    job: Job,
    own_page: str | None,
    launched: launch.Running | None,
) -> Sources:
    page = full_url(settings.server_metrics_url) if settings.server_metrics_url else own_page
    # The key is for the server under test, and goes to no other machine.
    same_host = page and urlsplit(page).hostname == urlsplit(full_url(job.url)).hostname
    return Sources(
        adapter=adapter.name,
        model=job.model,
        metrics_url=page,
        headers=credentials.headers if same_host else {},
        ca_file=settings.ca_file,
        pid=launched.pid if launched else settings.server_pid,
        gpu_urls=[full_url(url) for url in settings.gpu_metrics_url],
    )
