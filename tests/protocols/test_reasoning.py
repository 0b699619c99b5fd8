"""Reasoning in each of its forms, and usage against chunks. Every token takes one unit of time."""

import zlib
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from servers.protocols.openai import ChatStream
from servers.protocols.timed_tokens import timed_tokens
from tests.protocols.test_openai import HEAD, TOKEN, read
from tests.wire.quirks import DONE, counts, delta, event, json_reply


def play(script, usage, finish="stop", finish_at=None, **options):
    reply, end = ChatStream(**options), finish_at or script[-1][0]
    reply.feed(HEAD, 0)
    for at, data in [*script, (end, delta(finish) + event(choices=[], usage=usage) + DONE)]:
        reply.feed(b"%x\r\n%s\r\n" % (len(data), data), at)
    reply.feed(b"0\r\n\r\n", end)
    return reply


def words(start, end, step=1, field="content", text=" word"):
    return [(at, delta(**{field: text})) for at in range(start, end, step)]


def thought(count):
    return {"completion_tokens_details": {"reasoning_tokens": count}}


def choices(count):
    chunks = (event(choices=[{"index": i, "delta": {"content": " word"}}]) for i in range(count))
    return [(at, chunk) for chunk in chunks for at in range(1, 41)]


THOUGHTS, ANSWER = words(1, 31, field="reasoning_content"), words(31, 41)
# The script, its usage, and options. All are 40 tokens a choice, the last made at time 40.
STREAMS = {
    "plain": (words(1, 41), counts(40)),
    "a field": (THOUGHTS + ANSWER, counts(40) | thought(30)),
    "hidden": (ANSWER, counts(40) | thought(30)),
    "hidden and not named": (ANSWER, counts(40)),
    "a third hidden and not named": (words(14, 41), counts(40)),
    "hidden after a first chunk": (words(1, 2) + ANSWER, counts(40)),
    "hidden, outside the completion": (ANSWER, counts(10) | thought(30) | {"total_tokens": 72}),
    "hidden, only in the total": (ANSWER, counts(10) | {"total_tokens": 72}),
    "outside the completion": (THOUGHTS + ANSWER, counts(10) | thought(30) | {"total_tokens": 72}),
    "outside, with no total": (
        words(1, 11, field="reasoning") + words(11, 41),
        {"prompt_tokens": 32, "completion_tokens": 30, "reasoning_tokens": 10},
    ),
    "counted nowhere": (THOUGHTS + ANSWER, counts(10)),
    "a summary": (words(21, 31, 5, "reasoning") + ANSWER, counts(40) | thought(30)),
    "many in the first chunk": (words(30, 31, text=" word" * 30) + ANSWER, counts(40)),
    "eight in each chunk": (words(8, 41, 8, text=" word" * 8), counts(40)),
    "two in each but the first": (words(1, 3) + words(4, 41, 2, text=" a word"), counts(40)),
    "no chunk for the last thirty": (words(1, 11), counts(40), {"finish_at": 40}),
    "no chunk for the last four": (words(1, 37), counts(40), {"finish_at": 40}),
    "a late finish reason": (words(1, 41), counts(40), {"finish_at": 90}),
    "four choices": (sorted(choices(4), key=lambda x: x[0]), counts(160), {"choices": 4}),
}


@pytest.mark.parametrize("name", STREAMS)
def test_tpot_and_the_count_are_right(name):
    script, usage, *options = STREAMS[name]
    reply = play(script, usage, **dict(*options))
    assert (reply.fault, reply.output_tokens) == (None, 40 * reply.choices)
    assert (reply.times[-1] - reply.times[0]) / timed_tokens(reply) == pytest.approx(1, rel=0.01)
    assert reply.output_estimated == (name == "counted nowhere")


def test_a_stall_is_not_taken_for_hidden_tokens():
    assert timed_tokens(play(words(1, 21) + words(221, 241), counts(40))) == 39


@pytest.mark.parametrize(
    ("pieces", "answer", "at"),
    [
        (["<think>", " Oslo", "</think>", "\n\n", "Rome", "."], "Rome.", 5),
        (["\n", "<", "think", ">", "Oslo</", "think", "> Rome"], "Rome", 7),
        (["Oslo", "?", "</think>", "Rome"], "Rome", 4),
        (["[THINK]", "Oslo", "[/THINK]", "Rome"], "Rome", 4),
        (["<think>", "Oslo", "?"], "", None),
        (["<think>", "Oslo", "</think>", "\n"], "", None),
        (["Use ", "<think>", " and ", "</think>", "."], "Use <think> and </think>.", 1),
        (["\n", "<", "b>", " Rome"], "\n<b> Rome", 1),
    ],
)
def test_reasoning_between_tags_is_no_part_of_the_answer(pieces, answer, at):
    reply = play([(i, delta(content=x)) for i, x in enumerate(pieces, 1)], counts(len(pieces)))
    assert (reply.text, reply.answer_at, reply.unanswered) == (answer, at, at is None)
    assert len(reply.times) == len(pieces)


@given(st.lists(st.integers(1, 30), max_size=8))
def test_tags_may_be_cut_anywhere(cuts):
    text, cuts = " <think>a > b</think>\n Rome > Oslo", sorted({0, *cuts, 40})
    pieces = [text[start:end] for start, end in pairwise(cuts)]
    assert play([(1, delta(content=x)) for x in pieces], None).text == "Rome > Oslo"


@pytest.mark.parametrize(
    "thinking",
    [
        delta(reasoning="hm", content=""),
        delta(thinking="hm"),
        delta(reasoning_details=[{"type": "reasoning.text", "text": "hm"}]),
        delta(content=[{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}]),
    ],
)
def test_each_field_for_reasoning_is_a_token_and_no_answer(thinking):
    reply = play([(1, thinking), (2, thinking), (3, TOKEN)], counts(3))
    assert (list(reply.times), reply.answer_at, reply.text) == ([1, 2, 3], 3, " the")


@pytest.mark.parametrize(
    ("script", "usage"),
    [
        (THOUGHTS, counts(30)),
        ([(30, delta(role="assistant", content=""))], counts(30) | thought(30)),
        ([(30, delta(role="assistant", content=""))], counts(1)),
    ],
)
def test_a_budget_spent_on_reasoning_is_no_failure_and_no_answer(script, usage):
    reply = play(script, usage, "length")
    assert (reply.fault, reply.unanswered, reply.answer_at) == (None, True, None)
    assert reply.times[-1] == 30


@pytest.mark.parametrize("reason", ["content_filter", "SAFETY", "guardrail_intervened"])
def test_a_filtered_answer_fails(reason):
    assert play(words(1, 4), counts(3), reason).fault[0] == "filtered"


@pytest.mark.parametrize(
    "usage",
    [
        counts(3) | {"prompt_tokens_details": {"cached_tokens": 24}},
        counts(3) | {"prompt_cache_hit_tokens": 24, "prompt_cache_miss_tokens": 8},
        counts(3) | {"cached_tokens": 24, "prompt_tokens_details": {"cached_tokens": 0}},
        counts(3) | {"cache_read_input_tokens": 24},
        counts(3) | {"prompt_tokens": 8, "cache_read_input_tokens": 24},
        {"input_tokens": 32, "output_tokens": 3, "input_tokens_details": {"cached_tokens": 24}},
        {"input_tokens": 8, "output_tokens": 3, "cache_read_input_tokens": 24},
    ],
)
def test_cached_tokens_are_read_in_each_spelling(usage):
    reply = play(words(1, 4), usage)
    assert (reply.input_tokens, reply.cached_tokens, reply.output_tokens) == (32, 24, 3)


def test_tool_calls_are_put_together_as_a_whole_reply_gives_them():
    def call(name, arguments):
        return {"id": name, "type": "function", "function": {"name": name, "arguments": arguments}}

    pieces = [
        call("f", "") | {"index": 0},
        {"index": 0, "function": {"arguments": '{"a":'}},
        {"index": 0, "function": {"arguments": "1}"}},
        call("g", {"b": 2}) | {"index": 0},
    ]
    calls = [call("f", '{"a":1}'), call("g", '{"b":2}')]
    streamed = play([(1, delta(tool_calls=[piece])) for piece in pieces], counts(4), "tool_calls")
    choice = {"message": {"content": None, "tool_calls": calls}, "finish_reason": "tool_calls"}
    whole = read([json_reply(200, {"model": "ref", "choices": [choice]})])
    for reply in (streamed, whole):
        assert (reply.tool_calls, reply.model, reply.finish_reason) == (calls, "ref", "tool_calls")
        assert not reply.unanswered


def test_the_first_answer_is_placed_within_a_bulk_read():
    script = [(1, THOUGHTS[0][1]), *((40, data) for _, data in THOUGHTS[1:] + ANSWER)]
    reply = play(script, counts(40))
    reply.in_bulk = True
    assert reply.answer_at == 31


@pytest.mark.parametrize(("coding", "bits"), [("gzip", 31), ("deflate", 15), ("br", 15)])
def test_a_compressed_stream_is_read_token_by_token_or_its_coding_is_named(coding, bits):
    packer = zlib.compressobj(wbits=bits)
    packed = [packer.compress(e) + packer.flush(zlib.Z_SYNC_FLUSH) for e in [TOKEN, TOKEN, DONE]]
    reply = read([b"HTTP/1.1 200 OK\r\ncontent-encoding: %s\r\n\r\n" % coding.encode(), *packed])
    if coding == "br":
        assert "compressed with br" in reply.fault[1]
    else:
        assert (reply.fault, reply.text, list(reply.times)) == (None, " the the", [1, 2])
