"""The SLO and the report's terms in plain words, for whoever signs it."""

from loadtest.config.measures import BUILT_IN, OF_STREAMS
from loadtest.figures.schema import LimitResult, Summary
from loadtest.report.stages import measures_shown, reasons_first
from loadtest.report.table import Fact
from loadtest.report.text import counts_visits, given

_TERMS = {
    "TTFT": "Time to first token: the wait before an answer starts to appear.",
    "ITL": "Inter-token latency: one pause between two pieces of an answer.",
    "TPOT": "Time per output token: an answer's pace, once it has started.",
    "End to end": "The whole wait, from sending a request to the end of its answer.",
    "First answer": "The wait until the model's reasoning gives way to its answer.",
    "p50, p95, p99": "The time that 50, 95 or 99 of every 100 stay within.",
    "Token": "The unit a model reads and writes: about 3/4 of an English word.",
    "Visit": "One user's whole exchange, which may make several requests.",
    "mAP": "Mean average precision: how well boxes match the labels, from 0 to 1.",
    "Knee": "The load beyond which waits grow faster than throughput does.",
    "Stage": "A spell at one load. It is measured after a warm-up.",
    "SLO": "Service-level objective: the limits that the service must keep.",
    "Replica": "One copy of the server, with the hardware that it runs on.",
    "Capacity": "The most traffic that one replica was shown to carry within the SLO.",
    "Goodput": "Requests a second that succeeded and met every limit.",
    "Headroom": "The share of capacity that is kept unused at the peak.",
    "KV cache": "The server's memory for answers in progress.",
}
_LIMITS = {
    "ttft": "{share} of answers start within {time}",
    "itl": "{share} of the pauses in answers are shorter than {time}",
    "tpot": "{share} of answers take less than {time} a token",
    "e2e": "{share} of answers are complete within {time}",
    "visit": "{share} of visits take less than {time}, thinking aside",
    "errors": "fewer than {allowed} of requests fail",
    "dropped": "fewer than {allowed} of frames are dropped",
    "accuracy": "more than {share} of answers are right",
    "valid": "more than {share} of answers fit their schema or tool",
}
_OWN = "{share} of the values of {name} are {side} {time}"


def slo_in_words(summary: Summary) -> list[Fact]:
    """Every limit that was tested, with any that the SLO only implies."""
    limits = {x.limit: x for stage in summary.stages if stage.slo for x in stage.slo.limits}
    typed = summary.terms.slo
    return [
        Fact(text, _meaning(limits[text], text in typed) if text in limits else "")
        for text in dict.fromkeys([*typed, *limits])
    ]


def terms(summary: Summary) -> list[Fact]:
    """Only those that this run's report uses."""
    shown = {measure.name for measure in measures_shown(summary)}
    used: dict[str, object] = {
        **{BUILT_IN[name].title: name in shown for name in OF_STREAMS},
        "First answer": reasons_first(summary),
        "Token": summary.has("input_tokens"),
        "Visit": counts_visits(summary),
        "mAP": summary.detection,
        "Knee": summary.sweep,
        **dict.fromkeys(("SLO", "Replica", "Capacity", "Goodput"), summary.verdict),
        "Headroom": summary.terms.peak,
        "KV cache": any(s.memory.peak_kv_cache_fraction is not None for s in summary.stages),
    }
    return [Fact(term, meaning) for term, meaning in _TERMS.items() if used.get(term, True)]


def _meaning(limit: LimitResult, typed: bool) -> str:
    scale = 100 if limit.unit == "%" else 1
    sentence = _LIMITS.get(limit.metric, _OWN).format(
        name=limit.metric,
        side="over" if limit.is_floor else "under",
        share=f"{given(round(100 - limit.allowed * 100, 8))}%",
        allowed=f"{given(round(limit.allowed * 100, 8))}%",
        time=f"{given((limit.threshold or 0) * scale)} {limit.unit}".strip(),
    )
    sentence += f", where {limit.group.replace('=', ' is ', 1)}" if limit.group else ""
    sentence += "" if typed else " (assumed, since the SLO sets no such limit)"
    return f"{sentence[0].upper()}{sentence[1:]}."
