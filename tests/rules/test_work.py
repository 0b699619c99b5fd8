"""The work is the user's: a row goes whole, with no limit of ours, or it counts against a pass."""

import json

import pytest

from loadtest.runs.records import RowCounts
from loadtest.workload.dataset import read_dataset
from tests.analysis.stages import evenly, measured, needs, run_of
from tests.rules.helpers import chat_events, load, said, write_rows, write_scenario
from tests.scripted import NATURAL_TOKENS

SCHEMA = {"type": "object", "properties": {"pin": {"type": "string"}}}


def read(tmp_path, *rows):
    write_rows(tmp_path, rows)
    return read_dataset(str(tmp_path / "rows.jsonl"))


@pytest.mark.parametrize("own_text", [False, True])
def test_an_answer_with_no_limit_runs_to_its_end(scripted, tmp_path, own_text):
    scenario, flags = "chat", write_rows(tmp_path, [{"prompt": f"Why {n}?"} for n in range(9)])
    if own_text:
        scenario, flags = write_scenario(tmp_path, "LlmUser", "self.chat('Why is it so?')"), ""
    server = scripted()
    stage = load(tmp_path, scenario, server, f"-u 2 {flags}").stage
    assert stage["output_tokens"]["mean"] == NATURAL_TOKENS
    assert not server.seen[-1].json.keys() & {"max_tokens", "ignore_eos"}


def test_a_recorded_answer_gives_its_length_as_the_server_counts(scripted, tmp_path):
    def row(words):
        turns = [("human", f"Say {words} words."), ("gpt", " ".join(["lengthier"] * words))]
        return {"conversations": [{"from": who, "value": text} for who, text in turns]}

    server = scripted()  # it counts a word as a token, where four bytes a token would give 2.5
    load(tmp_path, "chat", server, f"-u 2 {write_rows(tmp_path, [row(40), row(80)] * 10)}")
    asked = {s.prompt.split()[-2]: s.json for s in server.seen if s.prompt.endswith("words.")}
    limits = {words: body["max_tokens"] for words, body in asked.items()}
    assert limits == pytest.approx({"40": 40, "80": 80}, rel=0.05) and asked["40"]["ignore_eos"]


@pytest.mark.parametrize(
    ("prompt", "reply"),
    [
        ("Why?", {"finish": "length"}),
        ("word " * 500, {"prompt_tokens": 256}),
    ],
    ids=["answer", "prompt"],
)
def test_a_row_that_the_server_cuts_has_failed(scripted, tmp_path, prompt, reply):
    server = scripted(lambda it, seen: it.events(chat_events({"content": "So"}, **reply), 0.02))
    result = load(tmp_path, "chat", server, f"-u 2 {write_rows(tmp_path, [{'prompt': prompt}])}")
    assert result.stage["errors"].keys() == {"cut"} and not result.stage["requests"]["ok"]


@pytest.mark.parametrize(
    ("column", "changed"),
    [
        ({"article": "word " * 100}, 1),
        ({"retrieved": ["one", "two"]}, 1),
        ({"settings": '{"depth": 3}'}, 1),
        ({"source": "wiki", "year": 2024}, 0),
        ({"answer": "word " * 100, "reference": ["a"]}, 0),
    ],
)
def test_a_bulky_or_structured_column_that_is_not_sent_changes_its_row(tmp_path, column, changed):
    assert read(tmp_path, {"prompt": "Sum it up.", **column}).changed == changed


def test_a_column_that_repeats_the_prompt_is_no_loss(tmp_path):
    text = "word " * 100
    assert not read(
        tmp_path, {"messages": [{"role": "user", "content": text}], "prompt": text}
    ).changed


@pytest.mark.parametrize(
    ("changed", "slo", "passes"),
    [(5, "e2e_p95<9s", True), (25, "e2e_p95<9s", False), (25, "e2e_p95<9s,errors<5%", True)],
)
def test_changed_rows_count_as_failures_do(changed, slo, passes):
    stage = measured(evenly(200), run=run_of(rows=RowCounts(1000, changed=changed)), slo=slo)
    assert needs(stage) == ["rows"] * (not passes)


@pytest.mark.parametrize(
    ("row", "lost"),
    [
        ({"prompt": "Sum it up.", "article": "word " * 100}, "'article'"),
        ({"turns": ["Hello.", "And then?"]}, "later turns"),
        ({"query": "Which?", "texts": ["One.", "Two."]}, "documents"),
    ],
)
def test_rows_that_cannot_go_whole_are_refused_before_a_sign_off(scripted, tmp_path, row, lost):
    server = scripted()
    result = load(
        tmp_path, "chat", server, f"--rate 5 --slo e2e_p50<9s {write_rows(tmp_path, [row])}"
    )
    assert (result.code, server.seen) == (2, []) and lost in said(result)


def test_public_layouts_of_tools_and_schemas_are_sent(tmp_path):
    tool = {"name": "f", "parameters": {"type": "dict", "properties": {"x": {"type": "float"}}}}
    berkeley = {"id": "1", "question": [[{"role": "user", "content": "Go"}]], "function": [tool]}
    dataset = read(tmp_path, berkeley, {"prompt": "Go", "schema": json.dumps(SCHEMA)})
    first, second = dataset.packed
    assert first.body["tools"][0]["function"]["parameters"] == {
        "type": "object",
        "properties": {"x": {"type": "number"}},
    }
    assert second.body["response_format"]["json_schema"]["schema"] == SCHEMA
    assert not dataset.changed


def test_a_schema_in_extra_body_ends_the_answer_by_itself(scripted, tmp_path):
    server = scripted(lambda it, seen: it.events(chat_events({"content": "{}"}), 0.02))
    flags = """-u 2 --extra-body '{"response_format": {"type": "json_object"}}'"""
    assert load(tmp_path, "chat", server, flags).stage["valid_answers"]["share"] == 1
    assert not any("ignore_eos" in seen.json for seen in server.seen)


def test_a_batch_of_texts_and_a_querys_documents_go_in_one_request(scripted, tmp_path):
    def answer(it, seen):
        texts = seen.json.get("documents") or seen.json["input"]
        each = [{"index": n, "relevance_score": 1, "embedding": [0.5]} for n in range(len(texts))]
        it.whole({"data": each, "results": each})

    texts = [f"Text {n}." for n in range(7)]
    body = {"input": texts, "dimensions": 64}
    server = scripted(answer)
    load(tmp_path, "embeddings", server, f"-u 1 {write_rows(tmp_path, [{'body': body}])}")
    sent = server.seen[-1].json
    assert [text[-7:] for text in sent["input"]] == texts and sent["dimensions"] == 64
    rows = write_rows(tmp_path, [{"query": "Which one?", "texts": texts}])
    load(tmp_path, "rerank", server, f"-u 1 {rows}")
    assert server.seen[-1].json["documents"] == texts


def test_a_conversation_plays_every_turn_of_its_row(scripted, tmp_path):
    rows = write_rows(tmp_path, [{"turns": [f"Turn {n}." for n in range(6)], "max_tokens": 2}])
    stage = load(tmp_path, "conversation", scripted(), f"-u 2 --think-time 0s {rows}").stage
    assert stage["requests_per_visit"] == 6
