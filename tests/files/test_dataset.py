import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from loadtest.files.problems import MAX_RECORD_CHARACTERS
from loadtest.workload.dataset import matches, read_dataset
from loadtest.workload.rows import Row
from servers.errors import SetupError

QUICK = settings(
    derandomize=True, max_examples=100, deadline=None, suppress_health_check=list(HealthCheck)
)


def user(text):
    return {"role": "user", "content": text}


def prompts(path):
    return [row.messages[-1]["content"] for row in read_dataset(path).packed]


@pytest.mark.parametrize("name", ["data.csv", "data.txt", "data.json"])
@pytest.mark.parametrize(
    "text",
    [
        'prompt,label,max_tokens\n"a, b",en,1200\n"c\nd",hi,\n',
        'My export\n\n Prompt ; LABEL ; Max Tokens\r\na, b;en;1.200\r\n;;\r\n"c\r\nd";hi;\r\n',
        'sep=,\nid,max_tokens,label,prompt,\n1,"1,200", en, "a, b" ,\n\n2,,hi,"c\nd",\n',
        'prompt\tlabel\tmax_tokens\na, b\ten\t1200.0\n"c\nd"\thi\t\nTotal\t\t1200\n',
        '{"prompt":"a, b","label":"en","max_tokens":1200}\n\n{"Prompt":"c\\nd","label":"hi"}',
        '// x\n[{"prompt":"a, b","label":"en","max_tokens":"1200"},\n'
        '{"prompt":"c\\nd","label":"hi","max_tokens":NaN},]',
        '{"data":[{"prompt":"a, b","label":"en","max_tokens":1200},\n'
        '{"prompt":"c\\nd","label":"hi"}]}',
    ],
)
def test_every_layout_reads_the_same_whatever_the_extension(save, text, name):
    assert list(read_dataset(save(text, name)).packed) == [
        Row([user("a, b")], "en", None, 1200),
        Row([user("c\nd")], "hi"),
    ]


@pytest.mark.parametrize(
    "lines",
    [
        ["Hello, world", "Hi, there", "Well, then"],
        ['"To be or not', 'to be" is whose line?', '"Quoted"'],
        ["[INST] Hello [/INST]", "[1] is a citation"],
        ["{name}, write to us", "{}"],
        ['["b", "a"] needs sorting', "Next"],
        ['{"a": 1} is what?', "Next"],
        ["Question, what is this?", "Answer me, please"],
        ["First", "Rewrite this text, prompt, or essay", "Last"],
        ["First", "Question", "Last"],
        ["# Heading", "// comment", "a;b|c\td"],
        ["What is 1,000?", "What is 2,000?"],
    ],
)
def test_plain_text_keeps_every_line_as_it_stands(save, lines):
    assert prompts(save("\n".join(lines), "prompts.txt")) == lines


@pytest.mark.parametrize("header", ["prompt\n", ""])
def test_a_one_column_csv_keeps_commas_and_quotations(save, header):
    path = save(header + 'One, two; three\n"a, ""b""\nc"\n"Hi" she said\n')
    assert prompts(path) == ["One, two; three", 'a, "b"\nc', '"Hi" she said']


def test_a_conversation_ends_at_its_last_user_turn(save):
    turns = [("system", "s"), ("human", "q1"), ("gpt", "a1"), ("human", "q2"), ("gpt", "a2")]
    record = {"conversations": [{"from": who, "value": text} for who, text in turns]}
    dataset = read_dataset(save(json.dumps([record], indent=1)))
    assert dataset.layout == "ShareGPT (JSON)"
    assert dataset.packed[0].messages == [
        {"role": "system", "content": "s"},
        user("q1"),
        {"role": "assistant", "content": "a1"},
        user("q2"),
    ]


def test_a_batch_file_keeps_content_parts_and_reports_what_it_leaves(save):
    parts = [{"type": "text", "text": "Hi"}]
    body = {
        "messages": [{**user(parts), "note": 1}],
        "max_completion_tokens": 7,
        "tools": [{"type": "x"}],
    }
    dataset = read_dataset(save(json.dumps({"custom_id": "a", "body": body})))
    assert list(dataset.packed) == [
        Row([user(parts)], output_tokens=7, body={"tools": [{"type": "x"}]})
    ]
    assert dataset.warnings[0].endswith("not used: 'note'")


def test_an_alpaca_task_keeps_its_input(save):
    assert prompts(save('[{"instruction": "Add", "input": "1 2"}]')) == ["Add\n\n1 2"]


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("Title\nprompt,label\na,x\n", "skipped line 1, above the header"),
        ("prompt,label\na,x\n,y\n", "skipped line 3, with no prompt"),
        ("prompt,lable\na,x\n", "not used: 'lable'"),
        ("prompt,label,expected\na,x\n", "fewer cells than the header on line 2"),
        ("prompt,label\na,Hindi\nb,hindi\n", "look alike"),
        ("prompt\na\nprompt\nb\n", "repeats the header"),
        ("prompt\n???? ?? ???\n", "question marks"),
        ("Frage\nWie spät ist es?\n", "no header"),
        ("prompt\ncafé\n".encode("cp1252"), "Windows-1252"),
    ],
)
def test_nothing_is_dropped_or_assumed_silently(save, text, warning):
    assert warning in "\n".join(read_dataset(save(text)).warnings)


@pytest.mark.parametrize("name", ["data.csv", "data.txt"])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no rows"),
        ("prompt,label\n", "no rows"),
        ("id,prompt\n1,a, b\n2,c, d\n", "line 2: the row has more cells"),
        ('prompt,label\na,x\n"b,y\nc,z\n', "line 3: a quoted cell"),
        ("prompt,Prompt\na,b\n", "line 1: .*twice"),
        ("id,frage\n1,a\n2,b\n", "no known column among 'id', 'frage'"),
        ("prompt;max_tokens\na;1.000\n", "line 2: .*1 or 1000"),
        ("prompt,max_tokens\na,0\n", "line 2: the output length is 0"),
        ('{"prompt": "a"}\n{"prompt": "b', "line 2: not valid JSON"),
        ('[\n{"prompt": "a"},\n', "line 1: this array is never closed"),
        ('{"prompt": "a"}\n{"promt": "b"}', "line 2: no prompt among 'promt'"),
        ("{'prompt': 'a'}\n{'prompt': 'b'}", "line 1: this looks like JSON"),
        ('{"prompt": "\\ud83d"}', "line 1: .*half an emoji"),
        ('{"messages": [{"role": "narrator", "content": "a"}]}', "line 1: .*'narrator'"),
    ],
)
def test_a_doubtful_file_is_refused_with_line_and_cause(save, text, cause, name):
    with pytest.raises(SetupError, match=cause):
        read_dataset(save(text, name))


@pytest.mark.parametrize("start", ["", "prompt,label\n", '{"prompt":"a"}\n', '[{"prompt":"'])
def test_an_endless_line_is_refused(save, start):
    with pytest.raises(SetupError, match="limit of 16,000,000 characters"):
        read_dataset(save(start + "a" * (MAX_RECORD_CHARACTERS + 1)))


@pytest.mark.parametrize("depth", [70, 100_000])
@pytest.mark.parametrize("frame", ['{"prompt":"a"}\n%s', "[\n%s]"])
def test_deep_nesting_is_refused(save, frame, depth):
    with pytest.raises(SetupError, match=r"line 2: .*limit of 64 levels"):
        read_dataset(save(frame % f'{{"prompt":"a","x":{"[" * depth}{"]" * depth}}}'))


@pytest.mark.parametrize("indent", [None, 1])
def test_a_json_array_longer_than_the_buffer_loses_nothing(save, indent):
    texts = [f'{n} "é" ' * (100_000 if n == 50 else n % 97 + 1) for n in range(2000)]
    document = json.dumps([{"prompt": text, "id": 10**9} for text in texts], indent=indent)
    assert prompts(save(document)) == texts
    with pytest.raises(SetupError, match=f"line {document.count(chr(10)) + 1}: not valid JSON"):
        read_dataset(save(document[:-1] + ",oops]"))


@QUICK
@given(
    st.lists(st.text(" a,;\t\"'\n[{|नि", min_size=1).map(str.strip).filter(bool), min_size=1),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le"]),
    st.booleans(),
)
def test_what_a_csv_writer_wrote_is_read_back(save, texts, separator, encoding, labelled):
    stream = io.StringIO()
    writer = csv.writer(stream, delimiter=separator)
    writer.writerows([text, "label"][: 1 + labelled] for text in ["prompt", *texts])
    assert prompts(save(stream.getvalue().encode(encoding))) == texts


@QUICK
@given(st.lists(st.sampled_from([*'[]{}",:;\n\t 1', "prompt", '"prompt"', '"messages"', "null"])))
def test_any_text_is_read_or_refused_without_a_crash(save, pieces):
    path = save("".join(pieces))
    try:
        assert read_dataset(path).packed
    except SetupError as error:
        assert path in str(error)


@pytest.mark.parametrize(
    ("expected", "answer"),
    [
        ("4", "It is 4."),
        ("new delhi", "**New  Delhi**, of course"),
        ("café", "CAFE\u0301!"),
        ("मंगल", "उत्तर मंगल है।"),
        ("42", "उत्तर ४२।"),
        ("-4", "x = −4"),
        ("东京", "首都是东京。"),
        ("?", " ? "),
    ],
)
def test_whole_words_match(expected, answer):
    assert matches(expected, answer)


@pytest.mark.parametrize(
    ("expected", "answer"),
    [
        *(("4", text) for text in ["42", "4.5", "3.4", ".4", "-4", "1/4", "4,000", "4:30", ""]),
        ("मंगल", "मंगलवार"),
        ("कम", "कमी"),
        ("राम", "आराम"),
        ("can", "can't"),
        ("C", "C++"),
        ("new delhi", "Delhi is not new"),
        ("", "anything"),
    ],
)
def test_parts_of_words_and_numbers_do_not_match(expected, answer):
    assert not matches(expected, answer)


def test_the_bundled_sample_is_clean_and_does_not_give_its_answers_away():
    dataset = read_dataset(str(Path(__file__).parents[2] / "scenarios/data/prompts.csv"))
    assert not dataset.warnings
    assert {row.label for row in dataset.packed} == {"English", "Hindi", "mixed"}
    checked = [row for row in dataset.packed if row.expected]
    assert checked
    assert not any(matches(row.expected, row.messages[0]["content"]) for row in checked)
