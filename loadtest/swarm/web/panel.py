"""The panel on Locust's page: what the run is doing, its stages, its verdict and its report.

Locust's own extended tables cannot hold a link, and stop updating when a run stops.
"""

import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2
import numpy as np

from loadtest.analysis.cost import hourly_cost
from loadtest.analysis.figures import StageFigures, Summary
from loadtest.config.settings import Settings
from loadtest.engine.observer import Observer, Pulse
from loadtest.report import text
from loadtest.runs.records import Request, Run, Stage

_LATENCIES = ("ttft_ms", "tpot_ms", "e2e_ms")
# Few enough to rank on every poll without holding up the streams.
_RECENT = 2000
_JINJA = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")), autoescape=True
)
# Compiled now, because later it would hold up the streams.
_TEMPLATES = {name: _JINJA.get_template(name) for name in ("panel.html", "extras.html")}


def render(template: str, **values: object) -> str:
    return _TEMPLATES[template].render(text=text, **values)


@dataclass(frozen=True, kw_only=True)
class _Row:
    load: str
    ok: int
    failed: int
    requests_per_s: float | None
    output_tokens_per_s: float | None
    p95_ms: dict[str, float | None]
    cost: float | None
    result: str
    notes: Sequence[str] = ()


class _RunningStage:
    """Rough figures, from the requests that have ended inside the window so far."""

    def __init__(self, stage: Stage) -> None:
        self.stage, self.elapsed_s, self.users = stage, 0.0, 0
        self._ok = self._failed = self._inputs = self._outputs = self._images = 0
        self._recent: dict[str, deque[float]] = {name: deque(maxlen=_RECENT) for name in _LATENCIES}

    def add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            ended_s = request.start_s + request.e2e_ms / 1000 - self.stage.warmup_s
            if not 0 <= ended_s < self.stage.seconds:
                continue
            self._failed += request.outcome == "failed"
            if request.outcome == "ok":
                self._ok += 1
                self._inputs += request.input_tokens or 0
                self._outputs += request.output_tokens or 0
                self._images += request.images
                for name, recent in self._recent.items():
                    if (value := getattr(request, name)) is not None:
                        recent.append(value)

    def row(self, settings: Settings, vision: bool) -> _Row:
        stage, price = self.stage, settings.price_per_hour
        share = (self.elapsed_s - stage.warmup_s) / stage.seconds
        seconds = min(share, 1) * stage.seconds
        units = self._images / 1000 if vision else (self._inputs + self._outputs) / 1e6
        cost = None
        if price is not None and units and seconds > 0:
            cost = hourly_cost(price, settings.exchange_rate, settings.tax) * seconds / 3600 / units
        users = f"{stage.concurrency} user{'' if stage.concurrency == 1 else 's'}"
        return _Row(
            load=f"{stage.rate:.4g}/s" if stage.rate else users,
            ok=self._ok,
            failed=self._failed,
            requests_per_s=self._ok / seconds if self._ok and seconds > 0 else None,
            output_tokens_per_s=self._outputs / seconds if self._outputs and seconds > 0 else None,
            p95_ms={n: float(np.quantile(v, 0.95)) if v else None for n, v in self._recent.items()},
            cost=cost,
            result="warm-up" if share < 0 else "ending" if share > 1 else f"running, {share:.0%}",
        )


def _row(stage: StageFigures, summary: Summary) -> _Row:
    cost = stage.cost
    failed = [stage.slo.reason] if stage.valid and stage.slo and stage.slo.result != "pass" else []
    return _Row(
        load=text.load(stage, summary),
        ok=stage.requests.ok,
        failed=stage.requests.failed,
        requests_per_s=stage.requests_per_s,
        output_tokens_per_s=stage.output_tokens_per_s,
        p95_ms={name: (spread := getattr(stage, name)) and spread.p95 for name in _LATENCIES},
        cost=cost.per_thousand_images if summary.kind == "vision" else cost.per_million_tokens,
        result="invalid" if not stage.valid else stage.slo.result if stage.slo else "done",
        notes=[*failed, *stage.warnings, *(f"{k}: {m}" for k, m in stage.error_messages.items())],
    )


@dataclass
class _RunView:
    step: str = "Starting"
    step_at: float = field(default_factory=time.monotonic)
    run: Run | None = None
    settings: Settings | None = None
    folder: Path | None = None
    rows: list[_Row] = field(default_factory=list)
    running: _RunningStage | None = None
    ended: bool = False
    summary: Summary | None = None  # only once it has ended: an earlier verdict could change
    problem: str | None = None

    @property
    def report(self) -> Path | None:
        path = self.folder / "report.html" if self.folder and self.summary else None
        return path if path and path.is_file() else None


class Panel(Observer):
    def __init__(self) -> None:
        self.runs: list[_RunView] = []

    @property
    def busy(self) -> bool:
        return bool(self.runs) and not self.runs[-1].ended

    @property
    def users(self) -> int:
        return running.users if self.runs and (running := self.runs[-1].running) else 0

    def html(self, report_url: Callable[[int], str]) -> str:
        if not self.runs:
            return ""
        view = self.runs[-1]
        rows = list(view.rows)
        if view.running and view.run and view.settings:
            rows.append(view.running.row(view.settings, view.run.kind == "vision"))
        waited_s = round(time.monotonic() - view.step_at)
        return render(
            "panel.html", runs=self.runs, rows=rows, waited_s=waited_s, report_url=report_url
        )

    def _view(self) -> _RunView:
        """A run whose flags are wrong is first heard of when it ends."""
        if not self.busy:
            self.runs.append(_RunView())
        return self.runs[-1]

    def configured(self, settings: Settings) -> None:
        self._view().settings = settings

    def preparing(self, step: str) -> None:
        view = self._view()
        view.step, view.step_at = step, time.monotonic()

    def run_began(self, run: Run, settings: Settings, folder: Path) -> None:
        view = self._view()
        view.run, view.folder = run, folder

    def stage_began(self, stage: Stage) -> None:
        self._view().running = _RunningStage(stage)

    def requests_ended(self, requests: Sequence[Request]) -> None:
        if self.busy and (running := self._view().running):
            running.add(requests)

    def pulsed(self, pulse: Pulse) -> None:
        if running := self._view().running:
            running.elapsed_s, running.users = pulse.elapsed_s, pulse.users

    def stage_ended(self, so_far: Summary) -> None:
        view = self._view()
        view.rows, view.running = [_row(stage, so_far) for stage in so_far.stages], None

    def run_ended(self, summary: Summary | None, problem: str | None) -> None:
        if summary:
            self.stage_ended(summary)
        view = self._view()
        view.summary, view.problem, view.running, view.ended = summary, problem, None, True
