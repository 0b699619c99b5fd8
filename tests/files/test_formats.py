"""Workbooks, Parquet and gzip give what the same rows give as text."""

import gzip
import json
import sys
import zipfile
from datetime import datetime

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from loadtest.files import text
from loadtest.workload.dataset import read_dataset
from loadtest.workload.rows import Row, user_says
from loadtest.workload.trace import read_trace
from servers.errors import SetupError

ROWS = [Row(user_says("a, b"), "7", None, 1200, body={"top_p": 0.5}), Row(user_says("नि\nd"), "hi")]
CSV = 'prompt,label,max_tokens,top_p\n"a, b",7,1200,0.5\n"नि\nd",hi,,\n'
TIMES = [datetime(2024, 1, 31, 23, 59, 59), datetime(2024, 2, 1, 0, 0, 0, 500_000)]


@pytest.fixture
def workbook(tmp_path):
    def write(**sheets):
        book = openpyxl.Workbook()
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "data.xlsx")
        return str(tmp_path / "data.xlsx")

    return write


@pytest.fixture
def parquet(tmp_path):
    def write(**columns):
        pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "data.parquet")
        return str(tmp_path / "data.parquet")

    return write


@pytest.mark.parametrize("name", ["data.csv.gz", "data.csv"])
def test_gzip_is_known_by_its_content(save, name):
    assert list(read_dataset(save(gzip.compress(CSV.encode()), name)).packed) == ROWS


def test_what_unpacks_past_the_limit_is_refused(save, monkeypatch):
    monkeypatch.setattr(text, "MAX_UNPACKED_BYTES", 1 << 20)
    with pytest.raises(SetupError, match="unpacks to more than the limit"):
        read_dataset(save(gzip.compress(b"\n" * (2 << 20))))


def test_a_workbook_may_have_a_cover_sheet_a_title_gaps_and_a_total(workbook):
    table = [
        ["Support prompts"],
        [],
        [None, "Prompt", "Label", "Max Tokens", "top_p"],
        [None, "a, b", 7, 1200.0, 0.5, None, "a note beside the table"],
        [],
        [None, "नि_x000D_\nd", "hi"],
        [None, "Total", None, 1200],
    ]
    dataset = read_dataset(workbook(Cover=[["Made in May"]], Data=table))
    assert list(dataset.packed) == ROWS
    assert dataset.layout == "prompts (Excel)"
    assert "only the sheet 'Data' is read, not 'Cover'" in dataset.warnings[0]


def test_a_workbook_with_no_header_needs_one_column(workbook):
    assert len(read_dataset(workbook(Data=[["a, b"], [], ["c"]])).packed) == 2
    with pytest.raises(SetupError, match="line 1: no known column among 'id', 'frage'"):
        read_dataset(workbook(Data=[["id", "frage"], [1, "a"]]))


def test_a_workbooks_dates_are_dates(workbook):
    rows = [["time", "input_tokens", "output_tokens"], *([time, 10, 5] for time in TIMES)]
    assert read_trace(workbook(Data=rows)).at_s.tolist() == [0, 1.5]


def test_a_workbooks_days_and_times_may_stand_apart(workbook):
    rows = [[time.date(), time.time(), 10, 5] for time in TIMES]
    path = workbook(Data=[["date", "time", "input_tokens", "output_tokens"], *rows])
    assert read_trace(path).at_s.tolist() == [0, 1.5]


def test_a_zip_that_is_no_workbook_is_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("data.csv", CSV)
    with pytest.raises(SetupError, match="zip archive"):
        read_dataset(str(tmp_path / "data.zip"))


def test_parquet_has_nulls_and_nans_for_gaps(parquet):
    path = parquet(
        prompt=["a, b", "नि\nd"],
        label=["7", "hi"],
        max_tokens=[1200.0, float("nan")],
        top_p=[0.5, None],
    )
    assert list(read_dataset(path).packed) == ROWS


def test_parquet_does_not_give_one_rows_keys_to_another(parquet, save):
    def tools(name):
        schema = {"properties": {name: {"type": "string"}}}
        return [{"type": "function", "function": {"name": name, "parameters": schema}}]

    turns = [user_says("a"), [{"role": "user", "content": "b", "name": "Asha"}]]
    rows = [{"messages": turns[n], "tools": tools(name)} for n, name in enumerate("xy")]
    path = parquet(messages=turns, tools=[row["tools"] for row in rows])
    assert list(read_dataset(path).packed) == list(read_dataset(save(json.dumps(rows))).packed)


@pytest.mark.parametrize("kind", [pyarrow.timestamp("ns", "UTC"), pyarrow.timestamp("ms")])
def test_parquets_times_and_nested_usage(parquet, kind):
    usage = [{"prompt_tokens": 10, "completion_tokens": 5}] * 2
    trace = read_trace(parquet(time=pyarrow.array(TIMES, kind), usage=usage))
    assert (trace.at_s.tolist(), trace.input_tokens.tolist()) == ([0, 1.5], [10, 10])


def test_parquet_that_cannot_be_read_gives_the_cure(save, monkeypatch):
    path = save(b"PAR1\x15\x04 cut off")
    with pytest.raises(SetupError, match="export it again"):
        read_dataset(path)
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(SetupError, match=r"pip install .*\[parquet\]"):
        read_dataset(path)
