import json

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from loadtest.workload.trace import read_trace
from servers.errors import SetupError


def with_times(times, name="time"):
    return f"{name};input_tokens;output_tokens\n" + "".join(f"{time};10;5\n" for time in times)


@pytest.mark.parametrize(
    ("layout", "text"),
    [
        (
            "Azure (CSV)",
            "TIMESTAMP,ContextTokens,GeneratedTokens\n"
            "2023-11-16 23:59:59.5000000,1200,7\n2023-11-17 00:00:01.5000000,30,8\n",
        ),
        (
            "BurstGPT (CSV)",
            "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens\n"
            "5,,9,GPT-4,1200,7,1207\n7,a,1,GPT-4,30,8,38\n",
        ),
        (
            "Mooncake (JSON Lines)",
            '{"timestamp": 0, "input_length": 1200, "output_length": 7, "hash_ids": [0, 1, 2]}\n'
            '{"timestamp": 2000, "input_length": 30, "output_length": 8, "hash_ids": [0]}\n',
        ),
        ("trace (TSV)", "Time (ms)\tPrompt Tokens\tOutput\n2500\t30\t8\n500\t1,200\t7.0\n"),
        (
            "trace (CSV)",
            "Date,Time,input_tokens,output_tokens\n"
            "31/01/2024,23:59:59,1200,7\n01/02/2024,00:00:01,30,8\n",
        ),
    ],
)
def test_each_layout_gives_the_same_requests(save, layout, text):
    trace = read_trace(save(text))
    assert (trace.layout, trace.warnings) == (layout, [])
    assert trace.at_s.tolist() == [0, 2]
    assert (trace.input_tokens.tolist(), trace.output_tokens.tolist()) == ([1200, 30], [7, 8])
    assert (trace.at_s.dtype, trace.input_tokens.dtype) == (np.float64, np.int32)
    assert trace.block_tokens == (512 if "Mooncake" in layout else None)


@pytest.mark.parametrize(
    "times",
    [
        ("2024-03-10T01:59:59-05:00", "2024-03-10T03:00:00.5-04:00"),
        ("2024/01/31 23:59:59", "2024/02/01 00:00:00.5"),
        ("1/31/2024 11:59:59 PM", "2/1/2024 12:00:00.5 AM"),
        ("01.02.2024 23:59:59", "02.02.2024 00:00:00,5"),
        ("31 Jan 2024 23:59:59", "February 1, 2024, 00:00:00.5"),
        ("31/Jan/2024:23:59:59 +0000", "01/Feb/2024:05:30:00.5 +0530"),
        ("01/02/2024 10:00:00", "01/02/2024 10:00:01.5"),
        ("Wed, 31 Jan 2024 23:59:59 GMT", "Thu Feb 01 2024 05:30:00.5 GMT+0530"),
        ("9:59:59", "10:00:00.5"),
        ("24:59:59", "25:00:00.5"),
        ("1700000000", "1700000001.5"),
        ("1700000000000", "1700000001500"),
    ],
)
def test_other_spellings_of_time_give_the_same_gap(save, times):
    assert read_trace(save(with_times(times))).at_s.tolist() == [0, 1.5]


@pytest.mark.parametrize(
    ("times", "cause"),
    [
        (("01/02/2024 10:00", "02/02/2024 10:00"), "line 2: .*day or the month first"),
        (("13/02/2024 10:00", "02/13/2024 10:00"), "line 3: .*not spelt like"),
        (("1,250", "2,500"), "line 2: .*decimal or a thousands"),
        (("2024-01-01 10:00:00", "2024-01-01 10:00:00Z"), "line 3: .*time zone"),
        (("23:59:59", "00:00:01"), "line 3: .*midnight"),
        (("15:46.7",), "line 2: time is '15:46.7'"),
        (("1", "NaN"), "line 3: time is 'NaN'"),
        (("1", ""), "line 3: time is empty"),
        (("20240131181546", "20240131181547"), "state the unit"),
    ],
)
def test_an_ambiguous_time_is_refused(save, times, cause):
    with pytest.raises(SetupError, match=cause):
        read_trace(save(with_times(times)))


def test_excel_date_serials_count_days(save):
    trace = read_trace(save(with_times([45322.75 + seconds / 86_400 for seconds in (0, 1.5, 60)])))
    assert trace.at_s.tolist() == [0, 1.5, 60]
    assert "Excel's dates" in trace.warnings[0]


def test_numbers_that_may_be_seconds_or_serials_need_a_unit(save):
    times = ["45322.25", "45322.75", "45323.25"]
    with pytest.raises(SetupError, match="`time_days` or `time_s`"):
        read_trace(save(with_times(times)))
    assert read_trace(save(with_times(times, "time_days"))).at_s[-1] == 86_400
    assert read_trace(save(with_times(times, "time_s"))).at_s[-1] == 1


@pytest.mark.parametrize("row", ["1,1700000000,4", "1,32,10000001"])
def test_a_row_past_the_token_limit_is_refused_by_line(save, row):
    with pytest.raises(SetupError, match=r"data.csv, line 3: .*limit is 10,000,000 tokens"):
        read_trace(save(f"time_s,input_tokens,output_tokens\n0,32,4\n{row}\n"))


@pytest.mark.parametrize(
    ("times", "extra", "last_s"),
    [
        ((0, 12, 61), {"chat_id": 1}, 61),
        ((0, 12, 61), {}, 0.061),
    ],
)
def test_a_published_layout_has_its_own_unit(save, times, extra, last_s):
    rows = [{"timestamp": at, "input_length": 40, "output_length": 8, **extra} for at in times]
    assert read_trace(save("\n".join(map(json.dumps, rows)))).at_s[-1] == last_s


OPENAI = {"prompt_tokens": 100, "completion_tokens": 7}


@pytest.mark.parametrize(
    "call",
    [
        {"usage": OPENAI, "max_tokens": 999, "input": "Hello"},
        {"request": {"max_tokens": 999}, "response": {"created": 5, "body": {"usage": OPENAI}}},
        {"response": json.dumps({"usage": OPENAI})},
        {"usage": {"input_tokens": 10, "cache_read_input_tokens": 90, "output_tokens": 7}},
        {"reply": {"promptTokenCount": 100, "candidatesTokenCount": 3, "thoughtsTokenCount": 4}},
        {"input": {"inputTokenCount": 100}, "output": {"outputTokenCount": 7}},
    ],
)
def test_a_gateways_log_gives_its_usage_and_counts_calls_without_any(save, call):
    calls = enumerate([{"status": 429}, call, {"usage": None}, call])
    rows = [{"startTime": f"2025-01-01T10:00:0{second}Z", **row} for second, row in calls]
    trace = read_trace(save("\n".join(map(json.dumps, rows))))
    assert (trace.at_s.tolist(), trace.left_out) == ([0, 2], 2)
    assert (trace.input_tokens.tolist(), trace.output_tokens.tolist()) == ([100, 100], [7, 7])
    assert any("left out lines 1, 3" in warning for warning in trace.warnings)


def test_a_row_of_totals_is_no_request(save):
    trace = read_trace(save("time_s,input_tokens,output_tokens\n0,5,2\n3,7,1\nTotal,12,3\n"))
    assert trace.input_tokens.tolist() == [5, 7] and "skipped line 4" in trace.warnings[0]


@pytest.mark.parametrize(
    "text",
    [
        with_times([0, 1]),
        with_times([0.5, 61.25], "timestamp"),
        "timestamp,input_length,output_length\n0,4,4\n12,4,4\n",
        "\n".join(f'{{"timestamp": {t}, "input_length": 4, "output_length": 4}}' for t in (0, 1.5)),
    ],
)
def test_a_unit_is_never_guessed(save, text):
    with pytest.raises(SetupError, match="nothing says in what unit; name the column `time_s`"):
        read_trace(save(text))


def test_a_stated_unit_needs_no_remark(save):
    trace = read_trace(save(with_times(["999,5", "1.001"], "time_s")))
    assert (trace.at_s.tolist(), trace.warnings) == ([0, 1.5], [])


def test_a_doubtful_mark_follows_the_order_of_the_times_and_says_so(save):
    trace = read_trace(save(with_times(["5", "1.118"], "time_s")))
    assert trace.at_s.tolist() == [0, 1113]
    assert "'1.118' on line 3" in trace.warnings[0]


@pytest.mark.parametrize("cell", ["-1", "1.5", "n/a", "", "99999999999", "1e999"])
def test_a_bad_length_names_its_line(save, cell):
    with pytest.raises(SetupError, match="line 3: output_tokens is"):
        read_trace(save(f"time_s,input_tokens,output_tokens\n0,1,1\n1,1,{cell}\n"))


def test_failed_requests_are_kept_and_counted(save):
    trace = read_trace(save("Timestamp,Request tokens,Response tokens\n1,9,0\n2,9,4\n"))
    assert trace.output_tokens.tolist() == [0, 4]
    assert "1 of 2 rows have 0 output tokens" in trace.warnings[0]


def test_the_block_size_follows_the_rows(save):
    row = {"timestamp": 0, "input_length": 40, "output_length": 1, "hash_ids": [1, "2", 2**64 - 1]}
    trace = read_trace(save(json.dumps(row)))
    assert (trace.block_tokens, trace.block_ids.tolist()) == (16, [1, 2, -1])
    assert "16 tokens" in trace.warnings[0]


@settings(derandomize=True, max_examples=50, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.integers(0, 5), st.lists(st.integers(0, 99), min_size=1)), min_size=1))
def test_sorting_is_stable_and_keeps_each_request_with_its_blocks(save, requests):
    rows = [
        {"timestamp": at, "input_length": 512 * len(ids), "output_length": n, "hash_ids": ids}
        for n, (at, ids) in enumerate(requests)
    ]
    trace = read_trace(save("\n".join(map(json.dumps, rows))))
    rows.sort(key=lambda row: row["timestamp"])
    assert trace.output_tokens.tolist() == [row["output_length"] for row in rows]
    blocks = np.split(trace.block_ids, trace.block_offsets[1:-1])
    assert [ids.tolist() for ids in blocks] == [row["hash_ids"] for row in rows]
