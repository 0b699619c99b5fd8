"""Each layout that people have gives the request that its row describes."""

import base64
import json

import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadtest.files.records import Records
from loadtest.files.text import Source
from loadtest.workload import messages
from loadtest.workload.dataset import read_dataset
from loadtest.workload.dataset_row import RowReader
from loadtest.workload.rows import Row, shortest_form, user_says
from servers.errors import SetupError

FUNCTION = {"name": "parcel", "parameters": {"type": "object", "properties": {}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
ASKED = user_says("Where is it?")


@pytest.fixture
def read(save):
    return lambda *rows: read_dataset(save("\n".join(map(json.dumps, rows)), "rows.jsonl"))


def call(call_id, arguments="{}"):
    function = {"name": "parcel", "arguments": arguments}
    calls = [{"id": call_id, "type": "function", "function": function}]
    return {"role": "assistant", "content": None, "tool_calls": calls}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda request: request,
        lambda request: {"custom_id": "1", "method": "POST", "body": request},
        lambda request: {"request": {"body": request}},
        lambda request: {"request_body": json.dumps(request)},
    ],
)
def test_a_request_is_kept_as_written(read, wrap):
    turns = [*ASKED, call("c1"), {"role": "tool", "tool_call_id": "c1", "content": "In Pune."}]
    body = {"tools": TOOLS, "tool_choice": "auto", "response_format": {"type": "json_object"}}
    body |= {"temperature": 0, "n": 2, "stop": ["\n"], "parallel_tool_calls": False}
    request = {"messages": turns, "model": "tax", "max_tokens": 24, "stream": False, **body}
    dataset = read(wrap(request))
    assert list(dataset.packed) == [Row(turns, output_tokens=24, model="tax", body=body)]
    assert (dataset.changed, dataset.models, dataset.warnings) == (0, {"tax": 1}, [])


@pytest.mark.parametrize(
    "record",
    [
        {"id": 1, "prompt": " a ", "label": 2.0},
        {"instruction": "a", "label": " "},
        {"messages": [{"role": "system", "content": "s"}, *ASKED]},
        {"messages": [*ASKED, {"role": "assistant", "content": "Here."}]},
    ],
)
def test_an_unused_key_does_not_change_the_request(read, record):
    assert read(record).packed == read({**record, "note": "x"}).packed


def test_the_run_learns_each_labels_share_of_the_rows(read):
    rows = [{"prompt": "a", "label": label} for label in ("Hindi", "Hindi", "Tamil", None)]
    assert read(*rows).counts.labels == {"Hindi": 0.5, "Tamil": 0.25}


def test_a_batch_file_keeps_fields_that_only_its_server_knows(read):
    dataset = read({"body": {"messages": ASKED, "top_n_sigma": 2, "extra_body": {"top_k": 5}}})
    assert dataset.packed[0].body == {"top_n_sigma": 2, "top_k": 5}


def test_a_tables_cells_become_numbers_switches_and_json(save):
    text = (
        "Prompt;Temperature;Top K;ignore_eos;Response Format;stop\n"
        'a;0,7;40;TRUE;"{""type"": ""json_object""}";END\nb;;;;;\n'
    )
    first, second = read_dataset(save(text)).packed
    assert first.body == {
        "temperature": 0.7,
        "top_k": 40,
        "ignore_eos": True,
        "response_format": {"type": "json_object"},
        "stop": "END",
    }
    assert second.body == {}


def test_a_row_number_named_n_does_not_ask_for_choices(save):
    dataset = read_dataset(save("n,prompt\n57,a\n"))
    assert (dataset.packed[0].body, dataset.changed) == ({}, 0)
    assert "not used: 'n'" in dataset.warnings[0]


def test_sharegpt_tool_roles_become_calls_and_results(read):
    turns = [
        ("human", "Where is it?"),
        ("function_call", '{"name": "parcel", "arguments": {"id": 7}}'),
        ("observation", '{"city": "Pune"}'),
        ("gpt", "In Pune."),
    ]
    record = {"conversations": [{"from": who, "value": text} for who, text in turns]}
    (row,) = read({**record, "tools": json.dumps([FUNCTION])}).packed
    result = {"role": "tool", "content": '{"city": "Pune"}', "tool_call_id": "c00001000"}
    assert row == Row(
        [*ASKED, call("c00001000", '{"id": 7}'), result],
        body={"tools": TOOLS},
        answer_bytes=len(turns[-1][1]),
    )


@pytest.mark.parametrize(
    "turns",
    [
        ["a", "b"],
        [{"text": "a"}, {"text": "b", "delay": 100}],
        [{"content": "a"}, {"role": "user", "content": "b"}],
    ],
)
def test_a_list_of_turns_opens_with_the_first_and_keeps_the_rest(read, turns):
    dataset = read({"question_id": 1, "turns": turns})
    assert list(dataset.packed) == [Row(user_says("a"), later_turns=[Row(user_says("b"))])]
    assert dataset.parts == {"later turns": 1}


def test_each_of_aiperfs_turns_has_its_own_limit(read):
    (row,) = read(
        {"turns": [{"text": "a", "output_length": 5}, {"text": "b", "max_tokens": 9}]}
    ).packed
    assert (row.output_tokens, row.later_turns[0].output_tokens) == (5, 9)


@pytest.mark.parametrize(
    "content",
    [
        [{"type": "text", "value": "Hi"}],
        [{"type": "text", "content": "Hi"}],
        [{"type": "input_text", "text": "Hi"}],
        [{"text": "Hi"}],
        {"type": "text", "text": "Hi"},
        ["Hi"],
    ],
)
def test_a_parts_words_are_found_under_any_usual_key(read, content):
    (row,) = read({"messages": [{"role": "user", "content": content}]}).packed
    assert row.messages[0]["content"] == [{"type": "text", "text": "Hi"}]


def test_a_part_with_no_words_is_refused(read):
    with pytest.raises(SetupError, match=r"line 1: .*has no words"):
        read({"messages": [{"role": "user", "content": [{"type": "text", "words": "Hi"}]}]})


def test_images_are_sent_from_a_column_a_turn_or_a_part(read, tmp_path):
    PIL.Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    data = base64.b64encode((tmp_path / "a.png").read_bytes()).decode()
    url, text = f"data:image/png;base64,{data}", {"type": "text", "text": "Hi"}
    wanted = [text, {"type": "image_url", "image_url": {"url": url}}]
    parts = [
        wanted[1],
        {"type": "input_image", "image_url": url},
        {"type": "image", "image": "a.png"},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
    ]
    dataset = read(
        {"prompt": "Hi", "image": "a.png"},
        {"turns": [{"text": "Hi", "images": [url]}]},
        *({"messages": [{"role": "user", "content": [text, part]}]} for part in parts),
    )
    assert [row.messages[0]["content"] for row in dataset.packed] == [wanted] * 6
    assert dataset.changed == 0


def test_images_past_the_limit_are_refused(read, tmp_path, monkeypatch):
    PIL.Image.new("RGB", (8, 8)).save(tmp_path / "a.png")
    monkeypatch.setattr(messages, "MAX_IMAGE_BYTES", (tmp_path / "a.png").stat().st_size)
    with pytest.raises(SetupError, match=r"line 2: .*limit"):
        read(*[{"prompt": "Hi", "image": "a.png"}] * 2)


@pytest.mark.parametrize(
    "lighter",
    [
        {"question": "Why?", "context": "A long passage"},
        {"prompt": "What is this?", "image": "absent.png"},
        {"prompt": "What is this?", "image": "rows.jsonl"},
        {"prompt": "Where?", "tools": "not JSON"},
        {"messages": [{"role": "user", "content": "Transcribe", "audio": "a.wav"}]},
    ],
)
def test_a_row_that_loses_something_costly_is_counted(read, lighter):
    dataset = read(lighter, {"prompt": "a", "category": "x"}, {"prompt": " "})
    assert (dataset.read, dataset.left_out, dataset.changed) == (3, 1, 1)
    assert any("1 of 2 rows would go without" in warning for warning in dataset.warnings)


TEXTS = st.sampled_from(["Hi", "Hi", "Why? ", " ", "", "e\u0301", None, 7])
TURNS = st.fixed_dictionaries({"role": st.sampled_from(["user", "assistant"]), "content": TEXTS})


@pytest.mark.parametrize(
    ("key", "values"), [("prompt", TEXTS), ("messages", st.lists(TURNS, max_size=2))]
)
@given(data=st.data(), labelled=st.booleans())
def test_the_short_cut_for_plain_rows_changes_nothing(key, values, data, labelled):
    record = st.fixed_dictionaries({key: values, **({"label": TEXTS} if labelled else {})})
    records = data.draw(st.lists(record, min_size=1, max_size=2))
    quick, full = (RowReader(Records(Source("a"), "JSON", iter(()), {})) for _ in range(2))
    if rows := quick.read_plain(records):
        assert rows == [shortest_form(full.read(dict(each))) for each in records]
        assert (quick.layouts, quick.unused, quick.answer) == (full.layouts, {}, full.answer)


def test_a_fault_deep_in_a_long_file_is_found_at_its_line(read):
    rows = [{"prompt": f"row {number}"} for number in range(1, 500)]
    rows[299], rows[349] = {"prompt": "?? ???? ??"}, {"prompt": " "}
    dataset = read(*rows)
    assert [row.messages[0]["content"] for row in dataset.packed] == [
        row["prompt"] for row in rows if row["prompt"].strip()
    ]
    assert "line 300;" in dataset.warnings[0] and "line 350," in dataset.warnings[1]
    with pytest.raises(SetupError, match="line 420: the text holds half an emoji"):
        read(*rows[:419], {"prompt": "\ud83d"}, *rows[420:])
