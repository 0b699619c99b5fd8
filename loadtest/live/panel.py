"""What the web page shows of each run: its state, its stages, its curve and its verdict.

Every finished figure and sentence is the report's own. They are worked out once, when a stage
ends, because the page asks every second and may share its event loop with the streams.
"""

import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from loadtest.config.measures import Measure, of_kind
from loadtest.config.settings import Settings
from loadtest.engine.observer import Observer, Pulse
from loadtest.engine.planning.outlook import Outlook
from loadtest.engine.resume import resume_command
from loadtest.figures.schema import StageFigures, Summary
from loadtest.live.stage_names import phase_name
from loadtest.report import sign_off, stages, text
from loadtest.report.charts import load_charts
from loadtest.report.notices import notices
from loadtest.report.plot import Chart
from loadtest.report.table import Fact
from loadtest.runs.records import Request, Run, Stage
from loadtest.verdict.summary import outcome
from loadtest.workload.patterns import PATTERNS

_RECENT = 2000  # requests in a rough percentile: few enough to rank on every poll
_IN_THE_HEADING = ("Simulated", "Incomplete")  # so the page does not repeat these notices


@dataclass(frozen=True, kw_only=True)
class Row:
    """A stage. `figures` are text, by the heading of their column."""

    number: int
    load: str
    result: str
    figures: dict[str, str]
    signed: bool = False
    notes: Sequence[str] = ()


class _Columns:
    """The headings that a run's stages get. ITL needs every gap, and is left to the report."""

    def __init__(self, measures: Sequence[Measure]) -> None:
        self.rates = {m: f"{text.heading(m)}/s" for m in of_kind(measures, "work")[-1:]}
        latencies = (m for m in of_kind(measures, "latency") if m.name != "itl")
        self.latencies = {m: f"{m.title} p95, {m.unit}" for m in latencies}


class RunningStage:
    """Rough figures, from the requests that have ended inside the window so far."""

    def __init__(self, stage: Stage, load: str, columns: _Columns) -> None:
        self.stage, self.elapsed_s, self.users = stage, 0.0, 0
        self._load, self._columns = load, columns
        self._ok, self._failed, self._done = 0, 0, dict.fromkeys(columns.rates, 0.0)
        self._recent = {metric: deque[float](maxlen=_RECENT) for metric in columns.latencies}

    def add(self, requests: Sequence[Request]) -> None:
        for request in requests:
            ended_s = request.start_s + request.e2e_ms / 1000 - self.stage.warmup_s
            if not 0 <= ended_s < self.stage.seconds:
                continue
            self._failed += request.outcome == "failed"
            if request.outcome != "ok":
                continue
            self._ok += 1
            for work in self._done:
                self._done[work] += request.value_of(work) or 0
            for metric, recent in self._recent.items():
                if (value := request.value_of(metric)) is not None:
                    recent.append(value)

    def row(self) -> Row:
        seconds = min(self.elapsed_s - self.stage.warmup_s, self.stage.seconds)
        figures = {"OK": f"{self._ok:,}", "Failed": f"{self._failed:,}"}
        done = {self._columns.rates[work]: amount for work, amount in self._done.items()}
        for heading, amount in {"Requests/s": self._ok, **done}.items():
            figures[heading] = text.number(amount / seconds if amount and seconds > 0 else None)
        for metric, recent in self._recent.items():
            p95 = float(np.quantile(recent, 0.95)) if recent else None
            figures[self._columns.latencies[metric]] = text.number(p95)
        phase = phase_name(self.stage, self.elapsed_s)
        return Row(
            number=self.stage.index + 1,
            load=self._load,
            result=f"running, {phase}" if phase.endswith("%") else phase,
            figures=figures,
        )


def _row(stage: StageFigures, summary: Summary, columns: _Columns) -> Row:
    figures = {"OK": f"{stage.requests.ok:,}", "Failed": f"{stage.requests.failed:,}"}
    figures["Requests/s"] = text.number(stage.requests_per_s)
    for work, heading in columns.rates.items():
        figures[heading] = text.number(stage.per_s(work))
    for metric, heading in columns.latencies.items():
        figures[heading] = text.number(spread.p95 if (spread := stage.spread_of(metric)) else None)
    for heading, score in {
        summary.measure("accuracy").title: stage.accuracy,
        "Valid": stage.valid_answers,
    }.items():
        if score:
            figures[heading] = stages.share_of(score)
    if summary.detection:
        figures["mAP"] = text.percent(summary.detection.map)
    if stage.frames:
        figures["Frames dropped"] = f"{stage.frames.dropped:,} of {stage.frames.due:,}"
    if summary.pricing:
        heading, amount = stages.unit_cost(stage.cost, summary)
        figures[heading] = stages.stage_money(amount, stage, summary)
    return Row(
        number=stage.index + 1,
        load=text.load(stage, summary),
        result=stages.result_of(stage).replace(text.MISSING, "done"),
        figures=figures,
        signed=stage is summary.signed_stage,
        notes=list(_stage_notes(stage)),
    )


def _stage_notes(stage: StageFigures) -> Iterator[str]:
    if stage.set_aside:
        yield stage.set_aside
    elif stage.valid and stage.slo and stage.slo.result != "pass":
        yield stage.slo.reason
    yield from stage.warnings
    yield from (f"{kind}: {message}" for kind, message in stage.error_messages.items())


def _cost_notes(summary: Summary) -> list[str]:
    if not summary.pricing:
        return ["Give a price per hour to see costs."]
    notes = [stages.cost_basis(summary.pricing, summary)]
    if stages.prices_tokens_apart(summary):
        notes.append("A million tokens counts input plus output.")
    if not all(stages.quotable(stage, summary) for stage in summary.stages):
        notes.append(stages.NOT_A_QUOTE)
    return notes


@dataclass(frozen=True, kw_only=True)
class Ending:
    """What leads the report. An earlier verdict could still change, so none is shown before."""

    result: str
    reason: str
    facts: list[Fact]
    remarks: list[tuple[str, str]]
    summary: Summary


@dataclass
class RunView:
    step: str = "Starting"
    step_at: float = field(default_factory=time.monotonic)
    run: Run | None = None
    folder: Path | None = None
    judged: bool = False  # it has an SLO
    notices: Sequence[tuple[str, str]] = ()  # to be read before any figure, each under its word
    rows: list[Row] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    cost_notes: list[str] = field(default_factory=list)
    running: RunningStage | None = None
    outlook: Outlook | None = None
    ended: bool = False
    ending: Ending | None = None
    problem: str | None = None  # why it has no summary
    resume_command: str | None = None

    def show(self, summary: Summary) -> None:
        columns = _Columns(summary.measures)
        self.rows = [_row(stage, summary, columns) for stage in summary.stages]
        self.charts = sorted(
            load_charts(summary, measures_only=True), key=lambda chart: not chart.limit
        )
        self.cost_notes, self.running = _cost_notes(summary), None

    @property
    def waited_s(self) -> int:
        return round(time.monotonic() - self.step_at)

    def table(self) -> tuple[list[str], list[Row]]:
        """Headings and rows. Once a stage has ended, a column with no figure is left out."""
        rows = [*self.rows, self.running.row()] if self.running else self.rows
        cells = [cell for row in rows for cell in row.figures.items()]
        filled = {heading for heading, figure in cells if figure != text.MISSING or not self.rows}
        return [heading for heading in dict(cells) if heading in filled], rows

    @property
    def report(self) -> Path | None:
        path = self.folder / "report.html" if self.folder and self.ending else None
        return path if path and path.is_file() else None


class Panel(Observer):
    """Keeps every run of this process, the latest last."""

    def __init__(self) -> None:
        self.runs: list[RunView] = []
        text.money(1, "INR"), text.money(1, None)  # Babel reads its tables now, not under load.

    @property
    def busy(self) -> bool:
        return bool(self.runs) and not self.runs[-1].ended

    @property
    def users(self) -> int:
        return running.users if self.runs and (running := self.runs[-1].running) else 0

    def _view(self) -> RunView:
        """A run whose flags are wrong is first heard of when it ends."""
        if not self.busy:
            self.runs.append(RunView())
        return self.runs[-1]

    def configured(self, settings: Settings) -> None:
        self._view().judged = bool(settings.slo)

    def preparing(self, step: str) -> None:
        view = self._view()
        view.step, view.step_at = step, time.monotonic()

    def run_began(self, run: Run, settings: Settings, folder: Path) -> None:
        view = self._view()
        view.run, view.folder = run, folder
        view.notices = [("Check the flags", notice) for notice in settings.notices]

    def planned(self, outlook: Outlook | None) -> None:
        self._view().outlook = outlook

    def stage_began(self, stage: Stage) -> None:
        if run := (view := self._view()).run:
            load = PATTERNS[run.pattern].load_name(stage)
            view.running = RunningStage(stage, load, _Columns(run.measures))

    def requests_ended(self, requests: Sequence[Request]) -> None:
        if self.busy and (running := self._view().running):
            running.add(requests)

    def pulsed(self, pulse: Pulse) -> None:
        if self.busy and (running := self._view().running):
            running.elapsed_s, running.users = pulse.elapsed_s, pulse.users

    def stage_ended(self, so_far: Summary) -> None:
        view = self._view()
        view.show(so_far)
        # A later stage may yet overturn a capacity or a knee, so none is marked before the end.
        view.charts = [replace(chart, uprights=()) for chart in view.charts]

    def run_ended(self, summary: Summary | None, problem: str | None) -> None:
        view = self._view()
        if summary:
            view.show(summary)
            view.notices = [pair for pair in notices(summary) if pair[0] not in _IN_THE_HEADING]
            if view.folder and not summary.complete:
                view.resume_command = resume_command(view.folder)
            result, reason = outcome(summary)
            facts, remarks = sign_off.headline(summary), sign_off.Lead(summary).remarks
            view.ending = Ending(
                result=result, reason=reason, facts=facts, remarks=remarks, summary=summary
            )
        view.problem, view.running, view.ended = problem, None, True
