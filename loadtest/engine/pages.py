"""Which metrics pages a run reads. One that the user named must be of use, or the run stops."""

from functools import partial

from loadtest.config.urls import full_url, origin
from loadtest.engine.trials import ServerTrials
from loadtest.tasks.task import Checked
from loadtest.telemetry.pages import read_gpu_page, read_server_page
from loadtest.telemetry.reading import Reading
from loadtest.telemetry.sampler import Sources
from loadtest.telemetry.scrape import scrape
from servers import registry
from servers.adapter import Adapter
from servers.errors import SetupError


def sources_of(trials: ServerTrials, checked: Checked) -> tuple[Sources, list[str]]:
    """What to read, and any warning. Behind a balancer, the usual page is some one replica's."""
    settings, adapter = trials.settings, trials.adapter
    named = [full_url(page) for page in settings.server_metrics_url]
    usual = adapter.metrics_path if settings.tested_replicas == 1 else None
    sources = Sources(
        adapter=adapter.name,
        model=checked.model,
        metrics_urls=named or ([trials.link.client.url_of(usual)] if usual else []),
        metrics=dict(checked.server.metrics),
        headers=trials.credentials.headers,
        key_origin=origin(trials.url),
        ca_file=settings.ca_file,
        pid=None,
        gpu_urls=[full_url(page) for page in settings.gpu_metrics_url],
        gpus=list(settings.gpus),
    )
    for page in named:
        read = partial(_as_any_server, adapter=adapter, sources=sources)
        _must_be_of_use("server", scrape(page, sources.headers_for(page), settings.ca_file, read))
    for page in sources.gpu_urls:
        _must_be_of_use("gpu", scrape(page, {}, settings.ca_file, read_gpu_page))
    if settings.tested_replicas in (1, len(named)) or not adapter.metrics:
        return sources, []
    return sources, [
        f"The server's own metrics need a page for each of its {settings.tested_replicas} "
        "replicas: --server-metrics-url A,B."
    ]


def _as_any_server(page: str, adapter: Adapter, sources: Sources) -> Reading:
    """A gateway hides what is behind it, so the page's own names say whose it is."""
    others = (registry.find(name) for name in registry.names())
    for each in (adapter, *(other for other in others if not other.simulated)):
        reading = read_server_page(page, adapter=each, model=sources.model)
        # Every process reports its CPU time, so that tells nothing.
        if reading.values.keys() - {"cpu_seconds"}:
            sources.adapter = each.name
            return reading
    return read_server_page(page, adapter=adapter, model=sources.model)


def _must_be_of_use(kind: str, reading: Reading) -> None:
    """A page that is only slow may yet answer."""
    if not (reading.values or reading.gpus or reading.late):
        why = reading.problems[0] if reading.problems else "Its page has no metric that is known"
        raise SetupError(f"--{kind}-metrics-url would have no effect. {why}. Mend it, or drop it.")
