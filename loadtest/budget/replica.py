"""What one replica carries: from a run folder, or as the plan states it."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from loadtest.analysis.figures import StageFigures, Summary, Verdict
from loadtest.analysis.summary import summarise
from loadtest.budget.plan import Service
from loadtest.config.options import SIGN_OFF
from servers.errors import SetupError


@dataclass(frozen=True, kw_only=True)
class Replica:
    capacity_rps: float
    # Means for one request.
    input_tokens: float
    output_tokens: float
    images: float = 0
    simulated: bool = False
    source: str
    warnings: tuple[str, ...]


class _Judged(msgspec.Struct):
    flags: dict[str, str]


def find_replica(service: Service, read: dict[Path, Summary]) -> Replica:
    """`read` keeps each folder's summary for the plan's other cases."""
    if not service.run:
        assert service.capacity_rps
        return Replica(
            capacity_rps=service.capacity_rps,
            input_tokens=service.input_tokens,
            output_tokens=service.output_tokens,
            source="as typed in the plan",
            warnings=("NOT MEASURED. Its capacity is typed in the plan. Name a run instead.",),
        )
    try:
        summary = read[service.run] = read.get(service.run) or _as_last_judged(service.run)
    except SetupError as error:
        raise SetupError(f"{service.key}.run: {error}") from None
    verdict = summary.verdict
    if not verdict:
        raise SetupError(
            f"{service.key}.run: {service.run} has no SLO, and capacity is the load that meets "
            f"one. Judge it first: loadtest report {service.run} --slo 'e2e_p95<2s,errors<1%'"
        )
    stage = next((s for s in summary.stages if s.index == verdict.capacity_stage), None)
    if not (verdict.capacity_rps and stage and stage.requests_per_s):
        raise SetupError(
            f"{service.key}.run: {service.run} shows no capacity, so no fleet can be sized from "
            f"it. Its verdict is '{verdict.result}': {verdict.reason}"
        )
    server = summary.server
    return Replica(
        capacity_rps=verdict.capacity_rps,
        input_tokens=(stage.input_tokens_per_s or 0) / stage.requests_per_s,
        output_tokens=(stage.output_tokens_per_s or 0) / stage.requests_per_s,
        images=(stage.images_per_s or 0) / stage.requests_per_s,
        simulated=server.simulated,
        source=f"within {summary.flags['slo']} in the run {summary.name} of "
        f"{summary.started_at[:10]} ({server.model} on {server.adapter})",
        warnings=tuple(_doubts(service, summary, verdict, stage)),
    )


def _as_last_judged(folder: Path) -> Summary:
    """`loadtest report` leaves its new limits in summary.json, and run.json as it was."""
    try:
        flags = msgspec.json.decode((folder / "summary.json").read_bytes(), type=_Judged).flags
    except (FileNotFoundError, NotADirectoryError):
        flags = {}
    except (OSError, ValueError, RecursionError):
        raise SetupError(
            f"its summary.json cannot be read. Rebuild it: loadtest report {folder}"
        ) from None
    return summarise(folder, {o.name: flags[o.name] for o in SIGN_OFF if o.name in flags})


def _doubts(
    service: Service, summary: Summary, verdict: Verdict, stage: StageFigures
) -> Iterator[str]:
    if summary.server.simulated:
        yield "SIMULATED. Its run used the simulator, so these costs describe no real server."
    if verdict.result != "pass":
        yield f"Its run did not pass ({verdict.result.upper()}). {verdict.reason}"
    if not verdict.limiting:
        yield "No stage of its run failed, so a replica may carry more and the fleet be smaller."
    if stage.concurrency:
        yield "Its capacity is from a closed loop, which has no bursts. Use --find-capacity."
    if stage.tokens_estimated:
        yield "Its token counts are estimates, because the server gave none."
    for name, planned in (("headroom", service.headroom), ("spares", service.spares)):
        if not planned and float(summary.flags.get(name, "0").strip("% ")):
            yield f"Its run was signed with --{name} {summary.flags[name]}; the plan has none."
    yield from (f"Its run warned: {text}" for text in (*summary.warnings, *stage.warnings))
