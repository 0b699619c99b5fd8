"""A table's numbers, as spreadsheets in different countries write them."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadtest.tools.prediction.stage_table import read_table
from servers.errors import SetupError

HEADER = ["input_length", "output_length", "concurrency", "ttft_ms_p50", "tpot_ms_p50"]


def read(separator, length, ttft, tpot):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "stages.csv")
        rows = (HEADER, [length, "128", "8", ttft, tpot])
        path.write_text("\n".join(separator.join(f'"{cell}"' for cell in row) for row in rows))
        (stage,) = read_table(str(path))[0]
    return stage.inputs[0], stage.figures["ttft_ms_p50"], stage.figures["tpot_ms_p50"]


@pytest.mark.parametrize(
    "cells",
    [
        (",", "1024.0", "1250", "15.25"),
        (",", "1,024", "1,250", "15.25"),
        (";", "1.024", "1.250", "15,25"),
        (";", "1 024", "1 250", "15,25"),
        (";", "1,024", "1,250", "15.25"),
        ("\t", "1024", "1,250", "15.25"),
    ],
)
def test_a_thousands_mark_is_told_from_the_tables_other_numbers(cells):
    assert read(*cells) == (1024, 1250, 15.25)


@pytest.mark.parametrize("ttft", ["1.250", "1,250"])
def test_a_number_that_the_table_leaves_in_doubt_is_refused(ttft):
    with pytest.raises(SetupError, match=r"line 2: ttft_ms_p50 .* may mean 1\.25 or 1250"):
        read(";", "1024", ttft, "15")


def test_a_number_too_large_to_be_a_measurement_is_refused():
    with pytest.raises(SetupError, match="ttft_ms_p50 is '1000000000'"):
        read(",", "1024", "1000000000", "15")


@given(
    thousandths=st.tuples(st.integers(1, 10**8), st.integers(1, 10**8)),
    places=st.sampled_from([0, 1, 3]),
    spelling=st.sampled_from([(",", ",."), (";", ",."), (";", ".,"), ("\t", ",."), ("\t", ".,")]),
)
def test_a_number_is_read_right_or_refused_as_doubtful(thousandths, places, spelling):
    separator, marks = spelling
    truth = [round(1 + number / 1000, places) for number in thousandths]
    cells = [f"{number:,.{places}f}".translate(str.maketrans(",.", marks)) for number in truth]
    try:
        assert read(separator, "512", *cells) == (512, *truth)
    except SetupError as refusal:
        assert separator != "," and "may mean" in str(refusal)


@pytest.mark.parametrize(("yes", "no"), [("TRUE", "FALSE"), ("1", "0"), ("WAHR", "FALSCH")])
def test_an_invalid_stage_is_left_out_however_a_spreadsheet_spells_that(tmp_path, yes, no):
    rows = [
        [*HEADER, "valid"],
        *(["512", "128", "8", ms, "15", says] for ms, says in (("90", yes), ("900", no))),
    ]
    (path := tmp_path / "stages.csv").write_text("\n".join(map(",".join, rows)))
    assert [stage.figures["ttft_ms_p50"] for stage in read_table(str(path))[0]] == [90]
    path.write_text(path.read_text().replace(f",{no}", ",maybe"))
    with pytest.raises(SetupError, match="write true or false"):
        read_table(str(path))


@pytest.mark.parametrize("column", ["predicted", "simulated"])
def test_a_mark_that_is_neither_true_nor_false_names_its_line(tmp_path, column):
    (path := tmp_path / "stages.csv").write_text(f"{','.join(HEADER)},{column}\n9,9,8,90,15,maybe")
    with pytest.raises(SetupError, match=f"line 2: {column} is 'maybe'; write true or false"):
        read_table(str(path))
