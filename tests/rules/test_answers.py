"""A 200 is not an answer."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadtest.runs.records import Grade, Visit
from tests.analysis.stages import answer, concluded, measured, needs
from tests.protocols.test_route import play
from tests.rules.helpers import chat_events, load, said, write_rows, write_scenario


def stream(*events):
    """Each event is its data, or its name and its data. They arrive at 1, 2, 3 and so on."""
    named = (event if isinstance(event, tuple) else (None, event) for event in events)
    pieces = [f"event: {n}\n" * bool(n) + f"data: {json.dumps(data)}\n\n" for n, data in named]
    reply = play("text/event-stream", *(piece.encode() for piece in pieces))
    reply.keep_the_answer()
    return reply


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ({"error": "no 'file' field in the request"}, "stream_error"),
        ({"data": None, "errors": [{"message": "no"}]}, "stream_error"),
        ({"success": False}, "stream_error"),
        ({"status": "FAILED"}, "stream_error"),
        ({"code": 503, "msg": "busy"}, "stream_error"),
        ({"result": {"error": "no"}}, "stream_error"),
        ([{"error": "no"}], "stream_error"),
        ("Error: out of memory", "stream_error"),
        ({"text": " ", "language": "en"}, "empty"),
        ({"choices": [{"message": {"role": "assistant", "content": ""}}]}, "empty"),
        ("", "empty"),
        ({"text": "Hello", "error": None, "errors": []}, None),
        ({"error": 0.02, "code": 411001}, None),
        ({"done": False, "output": ""}, None),
        ({"content": None, "tool_calls": [{"name": "f"}]}, None),
        ([{"status": "failed"}, {"status": "paid"}], None),
        ("Error handling is hard.", None),
        ({}, None),
    ],
)
def test_a_whole_reply_is_read_for_an_error_and_for_content(body, kind):
    data = body if isinstance(body, str) else json.dumps(body)
    fault = play("application/json", *[data.encode()] * bool(data)).fault
    assert (fault and fault[0]) == kind


def delta(**fields):
    return {"id": "c1", "object": "chunk", "choices": [{"index": 0, "delta": fields}]}


@pytest.mark.parametrize(
    ("events", "times"),
    [
        ([{"type": "message_start", "message": {"content": []}}, {"delta": {"text": "a"}}], [2]),
        ([delta(role="assistant", content=""), delta(content="a"), delta(content="b")], [2, 3]),
        ([delta(reasoning="hm"), delta(content="a")], [1, 2]),
        ([("status", "Searching"), {"sources": [{"text": "a page"}]}, {"token": "a"}], [3]),
        ([{"progress": 10}, {"progress": 90}, ("done", {"url": "a.png"})], [3]),
        ([{"conversationId": "7"}, {"t": "a"}, {"t": "b"}, ("done", {"text": "ab"})], [2, 3]),
        ([{"question": "Why?"}, {"piece": "a"}, {"piece": "b"}], [2, 3]),
    ],
)
def test_time_runs_to_the_first_content_in_any_format(events, times):
    reply = stream(*events)
    assert (reply.fault, list(reply.times)) == (None, times)


@pytest.mark.parametrize(
    ("events", "kind"),
    [
        ([delta(content="a"), {"error": {"message": "overloaded"}}], "stream_error"),
        ([delta(content="a"), {"choices": [{"finish_reason": "abort"}]}], "stream_error"),
        ([{"type": "message_start"}, {"type": "message_stop"}], "empty"),
        ([delta(reasoning="hm")], "empty"),
        ([{"text": "\n"}], "empty"),
    ],
)
def test_a_stream_with_an_error_or_no_answer_has_failed(events, kind):
    assert stream(*events).fault[0] == kind


KEYS = st.sampled_from(["error", "choices", "message", "text", "type", "code", "delta", "x"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers(0, 600) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=6,
)


@given(JSON)
def test_any_json_is_judged_without_raising(document):
    assert stream(document).settled and play("text/plain", json.dumps(document).encode()).settled


@pytest.mark.parametrize(
    ("asked", "deltas", "error"),
    [
        ({}, [{"content": "\n"}], "empty"),
        ({}, [{"reasoning": "hm"}], "empty"),
        ({"response_format": {"type": "json_object"}}, [{"content": "Sorry."}], "invalid"),
        ({"tools": [{"name": "f"}], "tool_choice": "required"}, [{"content": "No."}], "invalid"),
    ],
)
def test_a_chat_that_nobody_could_use_has_failed(scripted, tmp_path, asked, deltas, error):
    server = scripted(lambda it, seen: it.events(chat_events(*deltas), 0.02))
    rows = write_rows(tmp_path, [{"prompt": "Why?", **asked}])
    stage = load(tmp_path, "chat", server, f"-u 2 {rows}").stage
    assert stage["errors"].keys() == {error} and not stage["requests"]["ok"]


def test_a_route_that_only_answers_errors_stops_the_run_unless_any_body_will_do(scripted, tmp_path):
    server = scripted(lambda it, seen: it.whole({"error": "no 'file' field"}))
    result = load(
        tmp_path, write_scenario(tmp_path, "ServiceUser", "self.request('POST', '/')"), server
    )
    assert result.code == 2 and "no 'file' field" in said(result)
    lenient = write_scenario(tmp_path, "ServiceUser", "self.request('POST', '/', any_body=True)")
    assert load(tmp_path, lenient, server).stage["failure_rate"] == 0


@pytest.mark.parametrize("how", ["self.think(); first.fail", "self.fail"])
def test_a_scenario_fails_a_request_or_its_visit(scripted, tmp_path, how):
    numbers = itertools.count()
    server = scripted(lambda it, seen: it.whole({"n": next(numbers) if seen.path == "/a" else 0}))
    scenario = write_scenario(
        tmp_path,
        "ServiceUser",
        f"""
        first = self.request("POST", "/a")
        self.request("POST", "/b")
        if first.json()["n"] % 2:
            {how}("It is odd.")
        """,
    )
    think = "--think-time 300ms" * ("think" in how)  # longer than records wait to be sent
    stage = load(tmp_path, scenario, server, f"--rate 20 --arrivals constant {think}").stage
    assert stage["failure_rate"] == pytest.approx(0.25, abs=0.04)
    assert stage["error_messages"] == {"scenario": "It is odd."}
    assert stage["carried_visits_per_s"] == pytest.approx(10, abs=1.5)


def test_failed_visits_are_not_hidden_by_their_good_requests():
    requests = [answer(n / 200, visit=n // 10, step=n % 10) for n in range(2000)]
    visits = [Visit(0, n / 20, "ok", 300, number=n, requests=10) for n in range(200)]
    for visit in visits[::10]:
        visit.outcome, visit.reason = "failed", "It was wrong."
    stage = measured(requests, visits=visits, plan={"rate": 20}, slo="e2e_p95<1s,errors<1%")
    assert (stage.slo.result, needs(stage)) == ("fail", ["errors"])


def test_a_routes_answers_may_not_shrink_under_load():
    def stage(rate, characters):
        starts = [n / rate for n in range(10 * rate)]
        requests = [answer(s, visit=n, reply_characters=characters) for n, s in enumerate(starts)]
        visits = [Visit(0, s, "ok", 280, number=n, requests=1) for n, s in enumerate(starts)]
        return measured(requests, visits=visits, plan={"rate": rate}, slo="e2e_p50<1s")

    assert concluded([stage(4, 200), stage(20, 10)], slo="e2e_p50<1s").verdict.capacity_rps == 4
    assert concluded([stage(4, 200), stage(20, 195)], slo="e2e_p50<1s").verdict.capacity_rps == 20


@pytest.mark.parametrize(("mixed_up", "lacks"), [(1, []), (5, ["same answers"])])
def test_images_must_keep_their_answers_under_load(mixed_up, lacks):
    def grade(n):
        image = n % 5
        return Grade(item=f"{image}.jpg", predicted="x" if n > 50 and image < mixed_up else "cat")

    requests = [answer(n / 10, grades=[grade(n)]) for n in range(100)]
    assert needs(measured(requests, slo="e2e_p50<1s")) == lacks
