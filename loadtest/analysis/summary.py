"""A whole run folder, judged and priced."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from loadtest import tasks
from loadtest.analysis import cost, cost_split
from loadtest.analysis.figures import Pricing, StageFigures, Summary, Terms, Verdict
from loadtest.analysis.stage import measure_stage
from loadtest.analysis.verdict import sign_off
from loadtest.config.options import DEFAULTS, SIGN_OFF
from loadtest.config.settings import Flags, Settings, parse_settings
from loadtest.runs.folder import EVENTS, Reader
from loadtest.runs.records import FORMAT, Request, Run, RunEnded, StageBegan, StageEnded
from loadtest.runs.sample import Sample
from loadtest.tasks.flags import check_sign_off
from servers.errors import SetupError

EXIT_OK, EXIT_SETUP, EXIT_MISSED, EXIT_NO_CONCLUSION = 0, 2, 3, 4
_SIGN_OFF = frozenset(option.name for option in SIGN_OFF)


def summarise(folder: Path, changes: Flags | None = None, problem: str | None = None) -> Summary:
    """`changes` replace the run's own sign-off flags; `problem` is one that a full disk lost."""
    return _summarise(folder, _changed(Reader(folder).run().flags, changes or {}), problem)


def _summarise(folder: Path, flags: Flags, problem: str | None = None) -> Summary:
    reader = Reader(folder)
    run = reader.run()
    settings = parse_settings(flags, run.resolved)
    check_sign_off(settings, tasks.find(run.kind))
    events, samples = reader.events(), reader.samples()
    endings = [event for event in events if isinstance(event, RunEnded)]
    problem = problem or (endings[-1].problem if endings else "It was killed, or is still running.")
    if not problem and EVENTS in reader.damaged:
        problem = f"Its {EVENTS} is damaged."

    began = {event.stage.index: event for event in events if isinstance(event, StageBegan)}
    ended = {event.index: event for event in events if isinstance(event, StageEnded)}
    stages = []
    for index, requests in _by_stage(reader.requests(), sorted(began)):
        seconds = _window_s(folder, began[index], ended.get(index))
        if seconds > 0:
            stages.append(
                measure_stage(
                    began[index],
                    ended.get(index),
                    seconds,
                    requests,
                    samples,
                    settings,
                    run.pattern,
                )
            )
    summary = conclude(run, settings, stages, samples, problem)
    summary.warnings += [
        f"{name} has {count:,} damaged line(s), which were left out."
        for name, count in reader.damaged.items()
    ]
    return summary


def as_last_judged(folder: Path, changes: Flags | None = None) -> Summary:
    """The run under the limits and prices of its last report, with any `changes` to those."""
    own = Reader(folder).run().flags
    last = _changed(last_flags(folder), changes or {})
    return _summarise(folder, {n: text for n, text in own.items() if n not in _SIGN_OFF} | last)


def last_flags(folder: Path) -> Flags:
    """The sign-off flags of the last judgement: `loadtest report` keeps them in summary.json."""

    class Judged(msgspec.Struct):
        flags: dict[str, str]

    try:
        flags = msgspec.json.decode((folder / "summary.json").read_bytes(), type=Judged).flags
    except (FileNotFoundError, NotADirectoryError):
        flags = Reader(folder).run().flags
    except (OSError, ValueError, RecursionError):
        raise SetupError(
            f"{folder / 'summary.json'} cannot be read. Rebuild it: loadtest report {folder}"
        ) from None
    return {name: text for name, text in flags.items() if name in _SIGN_OFF}


def conclude(
    run: Run,
    settings: Settings,
    stages: list[StageFigures],
    samples: Sequence[Sample],
    problem: str | None,
) -> Summary:
    """Price measured stages and draw the verdict."""
    ratio = cost_split.output_cost_ratio(stages)
    pricing = _pricing(settings, ratio)
    if pricing:
        for stage in stages:
            cost.price_stage(stage, pricing)
    warnings = [*run.warnings, *dict.fromkeys(p for sample in samples for p in sample.problems)]
    if settings.measure_cost_split and not ratio and not problem:
        warnings.append(
            "The input:output cost ratio could not be measured: changing the lengths made too "
            "little difference, or a stage was unsound. Try longer prompts or more load."
        )
    verdict = sign_off(stages, settings, pricing, problem) if settings.slo else None
    flags = dict(settings.flags)
    gpus = next((sample.gpus for sample in samples if sample.gpus), None)
    return Summary(
        format=FORMAT,
        complete=not problem,
        problem=problem,
        name=run.name,
        started_at=run.started_at,
        scenario=run.scenario,
        kind=run.kind,
        pattern=run.pattern,
        server=run.server,
        flags=flags,
        command=run.command,
        versions=run.versions,
        hardware=run.hardware | ({"server GPUs": ", ".join(gpus)} if gpus else {}),
        pricing=pricing,
        warnings=warnings,
        assumptions=list(_assumptions(run, settings, pricing, stages, verdict)),
        stages=stages,
        verdict=verdict,
        terms=_terms(settings),
        resolved=DEFAULTS | {n: t for n, t in run.resolved.items() if n in DEFAULTS} | flags,
        notices=list(settings.notices),
        rows=run.rows,
        predicted=run.predicted,
    )


def outcome(summary: Summary) -> tuple[str, str]:
    """The verdict's word and its reason. A run with no SLO is "measured", and never passes."""
    stages = [stage for stage in summary.counted_stages if stage.role != "flat-out"]
    if summary.verdict:
        return summary.verdict.result, summary.verdict.reason
    if not summary.complete:
        return "inconclusive", "The run is incomplete."
    if not any(stage.requests.ok for stage in stages):
        return "inconclusive", "No request succeeded, so nothing was measured."
    if not all(stage.valid for stage in stages):
        return "inconclusive", "Not every stage is valid."
    return "measured", "No SLO was given, so there is no verdict. --slo adds one."


def exit_code(summary: Summary) -> int:
    word, _ = outcome(summary)
    return {"fail": EXIT_MISSED, "inconclusive": EXIT_NO_CONCLUSION}.get(word, EXIT_OK)


def _terms(settings: Settings) -> Terms:
    values = {name: getattr(settings, name) for name in Terms.__struct_fields__}
    return Terms(**values | {"slo": [limit.text for limit in settings.slo]})


def _changed(flags: Flags, changes: Flags) -> Flags:
    """An exchange rate belongs to its currency, so a new currency never inherits the old rate."""
    merged = {**flags, **changes}
    old, new = flags.get("currency", "").upper(), merged.get("currency", "").upper()
    if old and old != new and "exchange-rate" not in changes:
        if "price-per-hour" not in changes:
            raise SetupError(
                f"The run is priced in {old}. To show {new}, also give --exchange-rate (from the "
                f"price's own currency) or a --price-per-hour in {new}."
            )
        merged.pop("exchange-rate", None)
    return merged


def _by_stage(
    requests: Iterable[Request], indexes: list[int]
) -> Iterator[tuple[int, Iterable[Request]]]:
    """Each stage with its records, which the file holds in the order of the stages."""
    waiting = list(indexes)
    known = (request for request in requests if request.stage in indexes)
    for index, group in itertools.groupby(known, lambda request: request.stage):
        if index in waiting:
            while (earlier := waiting.pop(0)) != index:
                yield earlier, ()
            yield index, group
    for index in waiting:
        yield index, ()


def _window_s(folder: Path, began: StageBegan, ended: StageEnded | None) -> float:
    """For a stage that was cut short, the part whose requests had the time to finish."""
    if ended and not ended.cut_short:
        return ended.seconds
    last_s = longest_s = 0.0
    for request in Reader(folder).requests():
        if request.stage == began.stage.index:
            last_s = max(last_s, request.start_s + request.e2e_ms / 1000)
            longest_s = max(longest_s, request.e2e_ms / 1000)
    return min(last_s - longest_s - began.stage.warmup_s, began.stage.seconds)


def _pricing(settings: Settings, measured_ratio: float | None) -> Pricing | None:
    if settings.price_per_hour is None:
        return None
    return Pricing(
        price_per_hour=settings.price_per_hour,
        currency=settings.currency,
        exchange_rate=settings.exchange_rate,
        tax=settings.tax,
        hourly_cost=cost.hourly_cost(settings.price_per_hour, settings.exchange_rate, settings.tax),
        output_cost_ratio=measured_ratio or cost.ASSUMED_OUTPUT_COST_RATIO,
        ratio_measured=measured_ratio is not None,
    )


def _assumptions(
    run: Run,
    settings: Settings,
    pricing: Pricing | None,
    stages: Sequence[StageFigures],
    verdict: Verdict | None,
) -> Iterator[str]:
    if pricing:
        if settings.currency and not settings.exchange_rate:
            yield f"With no --exchange-rate, the price is taken to be in {settings.currency}."
        if run.kind == "llm":
            how = (
                "as measured"
                if pricing.ratio_measured
                else "assumed (--measure-cost-split measures it)"
            )
            yield f"Input:output cost per token is 1:{pricing.output_cost_ratio:.3g}, {how}."
        yield "A stage's cost is for a replica that carries that load all the time."
    if not verdict:
        return
    yield f"Each limit is tested at {settings.confidence * 100:g}% confidence."
    if not verdict.capacity_rps:
        return
    if any(stage.concurrency for stage in stages if stage.slo):
        yield (
            "Capacity comes from a closed loop, whose users wait their turn. Real arrivals come in "
            "bursts, so sign off with --rate or --find-capacity."
        )
    if any((stage.requests_per_visit or 1) > 1 for stage in stages):
        yield "A visit makes several requests: --rate counts visits, capacity counts requests."
    if settings.peak_rate:
        yield (
            f"Replicas share traffic evenly, and each carries what this one did. Headroom is "
            f"{settings.headroom * 100:g}%, spares are {settings.spares}, and a month is "
            f"{cost.HOURS_A_MONTH} hours."
        )
