import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from servers.protocols import sse
from servers.protocols.openai import ChatStream, Embeddings
from servers.protocols.openai_chunks import Wrapping, plain_tokens
from tests.wire.quirks import CASES, DONE, counts, delta, event, json_reply

CAPTURES = sorted((Path(__file__).parents[1] / "data" / "captures").glob("*/*.http"))
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
TOKEN, FINISH, USAGE = delta(content=" the"), delta("length"), event(choices=[], usage=counts(3))


def read(pieces, kind=ChatStream):
    """Piece i arrives at time i, and then the connection closes."""
    reply = kind()
    for at, piece in enumerate(pieces):
        reply.feed(piece, at)
    reply.closed(len(pieces))
    return reply


def play(*events):
    """Event i arrives at time i + 1."""
    return read([HEAD, *(b"%x\r\n%s\r\n" % (len(e), e) for e in events if e), b"0\r\n\r\n"])


def outcome(reply):
    counted = reply.input_tokens, reply.output_tokens, reply.cached_tokens
    return reply.fault, len(reply.times), reply.text, counted


@pytest.mark.parametrize("path", CAPTURES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_capture_reads_the_same_wherever_it_is_split(path):
    data = path.read_bytes()
    whole = outcome(read([data]))
    # Byte by byte, below, cuts everywhere at once; two pieces leave whole events beside a cut one.
    for cut in range(1, len(data), 1 if len(data) < 3000 else 53):
        assert outcome(read([data[:cut], data[cut:]])) == whole, cut
    assert outcome(read([data[i : i + 1] for i in range(len(data))])) == whole


@pytest.mark.parametrize("path", CAPTURES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_capture_gives_what_the_server_said(path):
    data = path.read_bytes()
    reply = read([data])
    if path.stem.startswith("error"):
        assert reply.fault[0] == f"http_{data.split()[1].decode()}"
        assert reply.fault[1][-25:] in data.decode()
    elif "engine_dies" in path.stem:
        assert reply.fault[0] == "stream_error" and "EngineCore" in reply.fault[1]
    elif "disconnect" in path.stem:
        assert reply.fault[0] == "connection_lost"
    else:
        texts = re.findall(rb'"(?:content|text)":("(?:[^"\\]|\\.)*")', data)
        said = re.findall(rb'"completion_tokens":(\d+)', data)
        assert reply.fault is None
        assert reply.text == "".join(map(json.loads, texts))
        assert reply.output_tokens == (int(said[-1]) if said else None)
        if path.stem in ("chat_stream_usage", "chat_stream_ignore_eos", "completions_stream"):
            assert reply.output_tokens - 1 <= len(reply.times) <= reply.output_tokens


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.status == 200])
def test_each_quirk_gives_its_exact_result(name):
    case, reply = CASES[name], ChatStream()
    reply.feed(HEAD if case.chunked else b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\n", 0)
    for at, data in case.script:
        reply.feed(b"%x\r\n%s\r\n" % (len(data), data) if case.chunked else data, at)
    if case.chunked and not case.reset:
        reply.feed(b"0\r\n\r\n", at)
    reply.closed(at)
    assert bool(reply.fault) == case.fails
    if not case.fails:
        tokens = reply.output_tokens or len(reply.times)
        found = {
            "ttft_ms": reply.times[0],
            "tpot_ms": (reply.times[-1] - reply.times[0]) / (tokens - 1),
            "itl_max_ms": max(b - a for a, b in zip(reply.times, reply.times[1:], strict=False)),
            "output_tokens": tokens,
        }
        assert {key: found[key] for key in case.expect} == pytest.approx(case.expect, abs=0.05)
        assert reply.answer_at == (400 if name == "reasoning" else 200)


THREE_TOKENS = {
    "bare CR": lambda e: e.replace(b"\n", b"\r"),
    "mixed line ends": lambda e: e.replace(b"\n\n", b"\r\n\n"),
    "no blank line": lambda e: e[:-1],
    "extra blank lines": lambda e: b"\n\n" + e + b"\n",
    "id, retry and event fields": lambda e: b"id: 7\nretry: 10\nevent: message\n" + e,
    "an unknown field": lambda e: b"foo: bar\n" + e,
    "a comment inside": lambda e: e[:-1] + b": hello\n\n",
    "data over several lines": lambda e: e.replace(b', "', b',\ndata: "'),
    "a byte-order mark": lambda e: b"\xef\xbb\xbf" + e,
    "ping events": lambda e: b'event: ping\ndata: {"type": "ping"}\n\ndata:\n\ndata: alive\n\n' + e,
    "a null error": lambda e: e.replace(b'{"id"', b'{"error": null, "usage": null, "id"'),
    "a chunk with no delta": lambda e: event(choices=[{"content_filter_results": {}}]) + e,
    "a null delta": lambda e: event(choices=[{"delta": None}]) + event(choices=None) + e,
    "NaN": lambda e: e.replace(b'"index": 0', b'"logprobs": NaN, "x": "\\ud83d"'),
    "content in parts": lambda e: e.replace(b'" the"', b'[{"type": "text", "text": " the"}]'),
    "a large event": lambda e: e.replace(b'"c1"', b'"%s"' % (b"x" * 3_000_000)),
    "empty tool calls": lambda e: delta(tool_calls=[], content=None) + e,
}


@pytest.mark.parametrize("name", THREE_TOKENS)
def test_other_framings_give_the_same_tokens(name):
    reply = play(*map(THREE_TOKENS[name], [TOKEN, TOKEN, TOKEN, FINISH, USAGE, DONE]))
    assert outcome(reply) == (None, 3, " the the the", (32, 3, None))
    assert list(reply.times) == [1, 2, 3]


@pytest.mark.parametrize(
    "ending",
    [
        [event(choices=[{"delta": {}, "finish_reason": "stop"}], usage=counts(9))],
        [event(choices=[{"delta": {}, "finish_reason": "stop", "usage": counts(9)}])],
        [FINISH, event(usage=counts(9))],
        [FINISH, event(choices=[], x_groq={"usage": counts(9)})],
        [FINISH, event(choices=[{"delta": {"content": ""}}], usage=counts(9))],
        [event(choices=[{"delta": {"content": ""}}], usage=counts(9)), DONE],
        [FINISH, event(usage={"input_tokens": 32, "output_tokens": 9.0})],
        [FINISH, event(usage=counts(9)), event(usage={"prompt_tokens": 0, "completion_tokens": 0})],
        [FINISH, DONE, event(usage=counts(9))],
        [FINISH, event(usage=counts(9)).rstrip()],
    ],
)
def test_usage_is_found_wherever_it_sits_and_is_no_token(ending):
    assert outcome(play(TOKEN, TOKEN, *ending)) == (None, 2, " the the", (32, 9, None))


@pytest.mark.parametrize(("said", "chunks"), [(3, 3), (2, 2)])
def test_an_empty_finishing_chunk_is_a_token_only_if_the_count_says_so(said, chunks):
    ending = delta("length", content=""), event(choices=[], usage=counts(said)), DONE
    assert len(play(delta(role="assistant", content=""), TOKEN, TOKEN, *ending).times) == chunks


@pytest.mark.parametrize(
    "error",
    [
        b'data: {"error": "boom"}\n\n',
        b'data: {"error": {"message": "boom"}, "choices": [{"delta": {"content": "x"}}]}\n\n',
        b'data: {"error": "boom", "error_type": "overloaded"}\n\n',
        b'data: {"object": "error", "message": "boom", "code": 500}\n\n',
        b'data: {"type": "error", "error": {"message": "boom"}}\n\n',
        b'data: {"errors": [{"message": "boom"}]}\n\n',
        b'data: [{"error": {"message": "boom"}}]\n\n',
        b'data: {"detail": "boom"}\n\n',
        b'data: {"code": 503, "message": "boom"}\n\n',
        b'data: {"choices": [{"delta": {}, "error": {"message": "boom"}}]}\n\n',
        b'error: {"code": 500, "message": "boom"}\n\n',
        b'event: error\ndata: {"message": "boom"}\n\n',
        b"event: error\ndata: boom\n\n",
        b"data: [ERROR] boom\n\n",
        b'{"error": {"message": "boom"}}\n',
    ],
)
def test_an_error_inside_a_200_fails_with_the_servers_message(error):
    reply = play(TOKEN, TOKEN, error, FINISH, USAGE, DONE)
    assert reply.fault[0] == "stream_error" and "boom" in reply.fault[1]


@pytest.mark.parametrize(
    ("events", "kind"),
    [
        ([TOKEN, delta("error"), DONE], "stream_error"),
        ([TOKEN, delta("abort", content="x"), USAGE, DONE], "stream_error"),
        ([TOKEN, b"event: error\n\n", DONE], "stream_error"),
        ([TOKEN, b'data: {"message": "x"}\nevent: error\n\n', DONE], "stream_error"),
        ([TOKEN, TOKEN[:40] + b"\n\n", FINISH, DONE], "protocol"),
        ([TOKEN, USAGE], "truncated"),
        ([delta(role="assistant", content=""), delta(content=""), FINISH, USAGE, DONE], "empty"),
        ([b"<html>Sign in</html>"], "protocol"),
        ([b'{\n "error": {\n "message": "x"}\n}'], "stream_error"),
        ([TOKEN, *[b"data: " + b"x" * (sse.MOST_EVENT_BYTES // 2)] * 3], "oversized"),
    ],
)
def test_a_broken_stream_fails_by_its_kind(events, kind):
    assert play(*events).fault[0] == kind


@given(st.lists(st.text(' a"\\\n\ré,:}न', min_size=1, max_size=4) | st.just("index"), min_size=1))
def test_chunks_that_differ_only_in_their_text_keep_that_text(texts):
    texts = [*"abcde", *texts]
    reply = play(*(delta(content=text) for text in texts), FINISH)
    assert reply.text == "".join(texts) and reply.fault is None
    assert list(reply.times) == list(range(1, len(texts) + 1))


@given(st.lists(st.sampled_from([TOKEN, delta(content='"'), FINISH, USAGE]), max_size=9), st.data())
def test_chunks_that_waited_together_read_as_they_do_alone(events, data):
    first = [b"%x\r\n%s\r\n" % (len(TOKEN), TOKEN)] * 5
    rest = b"".join(b"%x\r\n%s\r\n" % (len(e), e) for e in [*events, DONE, b""])
    cut = data.draw(st.integers(1, len(rest) - 1))
    late = read([HEAD, *first, rest[:cut], rest[cut:]])
    assert outcome(late) == outcome(play(*[TOKEN] * 5, *events, DONE))


def test_an_error_between_a_tokens_own_head_and_tail_is_still_seen():
    hidden = TOKEN.replace(b" the", b'x"}, "error": "boom", "z": {"y": "x')
    assert play(*[TOKEN] * 9, hidden, FINISH).fault == ("stream_error", "boom")


@given(
    st.sampled_from(["content", "reasoning"]),
    st.lists(
        st.lists(st.sampled_from([b"a", b'"', b",", b"\\", b"n", b"\xff", b"\n"])), min_size=1
    ),
)
def test_cutting_away_a_wrapping_gives_what_decoding_does(field, texts):
    token, reasoning = delta(**{field: " the"}), field == "reasoning"
    wrapping = Wrapping.of(token, reasoning)
    assert wrapping.tokens([token, token]) == [" the", " the"]
    events = [token.replace(b" the", b"".join(text)) for text in texts]
    assert wrapping.tokens(events) in (None, plain_tokens(b"".join(events), reasoning))


def test_text_that_mentions_an_error_is_no_error():
    assert play(TOKEN, delta(content='{"error": "x"}\n\nevent: error'), FINISH).fault is None


def test_a_reply_that_is_not_http_fails():
    assert read([b"SSH-2.0-OpenSSH\r\n"]).fault[0] == "protocol"


def test_an_informational_reply_is_passed_over():
    body = {"choices": [{"message": {"content": "hi"}}], "usage": counts(1)}
    assert read([b"HTTP/1.1 100 Continue\r\n\r\n", json_reply(200, body)]).text == "hi"


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ({"data": [{"embedding": [0.1, 0.2]}], "usage": {"prompt_tokens": 5}}, None),
        ({"data": [{"embedding": []}]}, "empty"),
        ({"error": {"message": "no"}}, "stream_error"),
    ],
)
def test_an_embeddings_reply_must_hold_a_vector(body, kind):
    reply = read([json_reply(200, body)], Embeddings)
    assert (reply.fault and reply.fault[0]) == kind
    assert kind or reply.input_tokens == 5


_KEYS = "choices delta message content text usage error finish_reason completion_tokens timings"
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(_KEYS.split()), inner, max_size=3)
    ),
    max_leaves=8,
)
FRAGMENTS = st.one_of(
    st.sampled_from(
        [TOKEN, FINISH, USAGE, DONE, b"\n", b"\r", b"data:", b"event: x\n", b"[" * 2000]
    ),
    st.binary(min_size=1, max_size=8),
    JSON.map(lambda value: b"data: %s\n\n" % json.dumps(value).encode()),
    JSON.map(lambda value: event(choices=[value])),
    JSON.map(lambda value: event(choices=[{"delta": value}], usage=value)),
)


@settings(max_examples=400)
@given(st.lists(FRAGMENTS, max_size=8), st.integers(1, 40))
def test_any_stream_settles_and_reads_the_same_however_it_is_cut(fragments, step):
    data = b"".join([TOKEN, *fragments])
    by_event = play(TOKEN, *fragments)
    assert by_event.settled
    assert not by_event.fault or "not HTTP" not in by_event.fault[1]  # a callback raised
    assert outcome(play(*(data[i : i + step] for i in range(0, len(data), step)))) == outcome(
        by_event
    )
