import gzip

import pytest

from loadtest.files.text import read_text
from loadtest.files.toml import read_toml
from servers.errors import SetupError

TEXT = "नमस्ते दुनिया\ncafé, 你好 👩‍🔧\n"


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
def test_every_unicode_encoding_and_line_end_reads_the_same(save, encoding, end):
    assert read_text(save(TEXT.replace("\n", end).encode(encoding))) == TEXT


@pytest.mark.parametrize("text", ["₹500\n", "BMW or Audi?\n", "a\u200b\u200cb\n ", "ÉÉ À Ç\n", ""])
def test_short_or_odd_utf8_is_still_utf8(save, text):
    assert read_text(save(text)) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be"])
def test_a_character_that_straddles_two_blocks_is_read_whole(save, encoding):
    text = "a" + "नमस्ते 你好\n" * 40_000
    assert read_text(save(gzip.compress(text.encode(encoding), 1))) == text


def test_western_text_in_windows_1252_is_read_however_late_its_first_accent(save):
    text = "plain\n" * 100_000 + "“Ação” costs 5 €"
    assert read_text(save(text.encode("cp1252"))) == text


@pytest.mark.parametrize(
    "content",
    [
        "one\nПривет\n".encode("cp1251"),
        "one\n你好世界\n".encode("gbk"),
        "one\nनमस्ते दुनिया".encode()[:-1],
        "é".encode() * 200_000 + "\ncafé\n".encode("cp1252"),
        b"the first line\nthe second\0\n",
    ],
    ids=len,
)
def test_text_that_would_be_misread_is_refused_by_line(save, content):
    with pytest.raises(SetupError, match=r"line 2: .* UTF-8"):
        read_text(save(content))


def test_what_is_not_a_text_file_is_named(save, tmp_path):
    for path, cause in [
        (save(gzip.compress(b"a" * 99)[:-9], "a.csv"), "cut off"),
        (save(b"\x89PNG\r\n\x1a\n\0\0", "b.csv"), "image/png"),
        (save(b"%PDF-1.4", "c.csv"), "pdf"),
        (str(tmp_path), "a folder"),
        (str(tmp_path / "absent"), "No such file"),
    ]:
        with pytest.raises(SetupError, match=cause):
            read_text(path)


def test_toml_allows_capital_booleans_but_leaves_strings_alone(save):
    text = "a\xa0= True # True\nb = 'True\xa0'\n".encode("utf-16")
    assert read_toml(save(text)) == {"a": True, "b": "True\xa0"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a = 1\nb = 30s\n", "line 2: at 'b', .*quotes"),
        ("a = 1\na = 2", "line 2: .*set twice"),
        ('a = "C:\\data"', "line 1: .*single quotes"),
        ("a = " + "[" * 5000, "limit of 64 levels"),
        ("a." * 50_000 + "a = 1", "limit of 64 levels"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_toml_names_the_cause(save, text, cause):
    with pytest.raises(SetupError, match=cause):
        read_toml(save(text))
