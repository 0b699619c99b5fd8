"""Run folders made from a seeded queue, with no server and no waiting."""

import heapq
import random

import msgspec

from loadtest.report.files import write_reports
from loadtest.runs import folder as files
from loadtest.runs.records import (
    FORMAT,
    Grade,
    Health,
    Request,
    Run,
    RunEnded,
    Server,
    Stage,
    StageBegan,
    StageEnded,
)
from loadtest.runs.sample import Sample
from loadtest.verdict.summary import summarise

SLOTS = 4  # with 100 ms a request, the queue carries 40 requests/s
HOSTILE = '=1+1 [bold]<script>window.hacked=1</script><img src="http://127.0.0.1:9/x">|`\x1b[2J\x00'
SIGN_OFF = {
    "slo": "ttft_p95<500ms,errors<1%",
    "peak-rate": "20",
    "average-rate": "5",
    "headroom": "20%",
    "spares": "1",
    "price-per-hour": "2.5",
    "currency": "INR",
    "exchange-rate": "88",
    "tax": "18%",
}


def rates(*values, seconds=30, **more):
    return [Stage(rate=rate, seconds=seconds, warmup_s=2, **more) for rate in values]


def users(*values, seconds=10, **more):
    return [Stage(concurrency=count, seconds=seconds, warmup_s=1, **more) for count in values]


def search(*values):
    """Scouts, and a proof of the last one."""
    return [*rates(*values, role="scout"), *rates(values[-1], seconds=60, role="proof")]


def make_run(
    path,
    stages,
    flags=None,
    *,
    service_ms=100,
    slots=SLOTS,
    seed=1,
    kind="llm",
    pattern="steady",
    change=None,
    problem=None,
    invalid=(),
    readings=None,
    about=None,
    **server,
):
    """`change(request, number)` edits each record; the `invalid` stages lose one.

    `about` holds further fields of run.json.
    """
    path.mkdir(parents=True)
    run = Run(
        format=FORMAT,
        name=path.name,
        started_at="2026-01-02T03:04:05+00:00",
        scenario={"llm": "chat"}.get(kind, kind),
        kind=kind,
        pattern=pattern,
        flags=_load_flags(stages, flags or {}),
        seed=seed,
        command=f"loadtest run chat --model {server.get('model', 'tiny')}",
        server=Server(**{"adapter": "vllm", "model": "tiny"} | server),
        versions={"loadtest": "0.1.0"},
        hardware={"generator processor": "2 cores"},
        **{"visit_s": service_ms / 1000} | (about or {}),
    )
    files.write_json(path / files.RUN, run)
    chance, now_s, events, requests = random.Random(seed), 0.0, [], []
    for index, plan in enumerate(stages):
        stage = msgspec.structs.replace(plan, index=index)
        records = list(_served(stage, service_ms, slots, kind, chance))
        for number, record in enumerate(records if change else ()):
            change(record, number)
        events.append(StageBegan(stage, now_s, workers=1))
        requests += records
        now_s += stage.warmup_s + stage.seconds + 1
        health = Health(
            requests=len(records) + (index in invalid),
            loop_lag_p99_ms=0.5,
            mean_users=stage.concurrency,
        )
        events.append(StageEnded(index, now_s, stage.seconds, [health]))
    events.append(RunEnded(now_s, problem))
    samples = [Sample(at_s, readings(at_s)) for at_s in range(int(now_s)) if readings]
    for name, lines in {
        files.EVENTS: events,
        files.REQUESTS: requests,
        files.TELEMETRY: samples,
    }.items():
        (path / name).write_bytes(msgspec.json.Encoder().encode_lines(lines))
    return path


def reported(path, changes=None):
    summary = summarise(path, changes)
    assert write_reports(path, summary) is None
    return summary


def memory(at_s):
    return {"rss_bytes": 2**30 + at_s * 2**20, "kv_cache_fraction": 0.5, "preemptions": at_s}


def failing(message="the server is busy", every=1):
    def change(request, number):
        if number % every == 0:
            request.outcome, request.error, request.message = "failed", "http_503", message

    return change


def slowed(extra_ms, when):
    """A later first token for the requests that `when(request, number)` picks."""

    def change(request, number):
        if when(request, number):
            request.ttft_ms += extra_ms
            request.e2e_ms += extra_ms

    return change


def grading(wrong=()):
    """Ten images, of which those in `wrong` get another answer."""

    def change(request, number):
        item = number % 10
        groups = {"class": "cat" if item < 5 else "dog", "device": "phone"}
        answer = "fox" if item in wrong else groups["class"]
        request.grades = [Grade(item not in wrong, f"{item}.jpg", answer, groups)]

    return change


def _load_flags(stages, flags):
    loads = {
        name: ",".join(dict.fromkeys(str(n) for stage in stages if (n := getattr(stage, name))))
        for name in ("rate", "concurrency")
    }
    given = {name: text for name, text in loads.items() if text}
    return flags if "find-capacity" in flags else given | flags


def _served(stage, service_ms, slots, kind, chance):
    free_s = [0.0] * slots
    due_s = [chance.random() / 10 for _ in range(stage.concurrency or 1)]
    heapq.heapify(due_s)
    while (start_s := heapq.heappop(due_s)) < stage.warmup_s + stage.seconds:
        work_s = service_ms / 1000 * chance.uniform(0.8, 1.2)
        end_s = max(start_s, heapq.heappop(free_s)) + work_s
        heapq.heappush(free_s, end_s)
        heapq.heappush(due_s, start_s + chance.expovariate(stage.rate) if stage.rate else end_s)
        request = Request(stage.index, start_s, "ok", (end_s - start_s) * 1000)
        if kind == "vision":
            request.images = 1
        else:
            request.input_tokens = 100
        if kind == "llm":
            request.ttft_ms = request.answer_ms = request.e2e_ms - work_s * 800
            request.gaps_us, request.output_tokens = [round(work_s * 200_000)] * 4, 5
        yield request
