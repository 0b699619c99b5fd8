"""The one place where bytes become text. Every kind of line end becomes a line feed."""

import codecs
import re
from collections.abc import Iterator
from pathlib import Path

from loadtest.files.problems import MAX_RECORD_CHARACTERS, TOO_LONG, at_line
from servers.errors import SetupError

_CHUNK = 1 << 18
# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_TEXT = {
    b"PK\x03\x04": "an Excel workbook or a zip archive; save it as CSV UTF-8, or unpack it",
    b"\xd0\xcf\x11\xe0": "an Excel or Word file; save it as CSV UTF-8 or as text",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"PAR1\x15": "a Parquet file; export it as JSON Lines or CSV",
    b"%PDF-": "a PDF; save its content as text",
    b"{\\rtf": "rich text; save it as plain text",
    b"\x89PNG": "an image, where a text file is needed",
    b"\xff\xd8\xff": "an image, where a text file is needed",
    b"version https://git-lfs": "a Git LFS pointer, not the data; run `git lfs pull`",
}
# Western text has an accent here and there. Three in a row are another script's code page, and
# a well-formed UTF-8 sequence means that two encodings are mixed.
_NOT_WESTERN = re.compile(
    rb"[\xc0-\xff]{3}|[\x80-\x84\x86-\x90\x98-\x9f\xa1-\xff]{4}|[\x81\x8d\x8f\x90\x9d]"
    rb"|[\xc2-\xc5][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}"
)


class TextFile:
    """A file whose encoding is known. It can be read many times, a piece at a time."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.warnings: list[str] = []
        self._file = Path(path).expanduser()
        try:
            if not self._file.is_file():
                self._file.stat()
                kind = "a folder" if self._file.is_dir() else "a pipe or device"
                raise SetupError(f"{path} is {kind}; give the path of a saved file")
            self._encoding = self._detect_encoding()
        except OSError as error:
            raise SetupError(f"cannot read {path}: {error.strerror}; check the path") from None

    def warn(self, text: str) -> None:
        self.warnings.append(f"{self.path}: {text}")

    def chunks(self) -> Iterator[str]:
        line = 1
        with self._file.open(encoding=self._encoding) as stream:
            try:
                while chunk := stream.read(_CHUNK):
                    if "\0" in chunk:
                        line += chunk.count("\n", 0, chunk.index("\0"))
                        cause = "holds a NUL character, which is not text; save the file as UTF-8"
                        raise at_line(self.path, line, cause)
                    line += chunk.count("\n")
                    yield chunk
            except UnicodeError:
                raise self._undecodable(self._encoding) from None

    def lines(self) -> Iterator[str]:
        """Each line without its end, and without the marks that joining files leaves behind."""
        count, rest = 0, ""
        for chunk in self.chunks():
            lines = chunk.split("\n")
            lines[0] = rest + lines[0]
            if len(lines[0]) > MAX_RECORD_CHARACTERS:
                raise at_line(self.path, count + 1, f"the line is {TOO_LONG}")
            if "\ufeff" in chunk:
                lines = [line.removeprefix("\ufeff") for line in lines]
            rest = lines.pop()
            count += len(lines)
            yield from lines
        if rest:
            yield rest

    def _blocks(self) -> Iterator[bytes]:
        with self._file.open("rb") as stream:
            while block := stream.read(_CHUNK):
                yield block

    def _detect_encoding(self) -> str:
        head = next(self._blocks(), b"")
        for start, what in _NOT_TEXT.items():
            if head.startswith(start):
                raise SetupError(f"{self.path} is {what}")
        for mark, encoding in _MARKS.items():
            if head.startswith(mark):
                return encoding
        # In UTF-16 each space, digit and line end has a zero byte, always on the same side.
        even, odd = head[::2].count(0), head[1::2].count(0)
        if max(even, odd) > max(len(head) // 50, 1, 4 * min(even, odd)):
            return "utf-16-be" if even > odd else "utf-16-le"
        try:
            for _ in codecs.iterdecode(self._blocks(), "utf-8"):
                pass
        except UnicodeDecodeError:
            if any(_NOT_WESTERN.search(block) for block in self._blocks()):
                raise self._undecodable("utf-8") from None
            self.warn("not UTF-8, so read as Windows-1252; if accents look wrong, save as UTF-8")
            return "cp1252"
        return "utf-8"

    def _undecodable(self, encoding: str) -> SetupError:
        line = 1
        with self._file.open(encoding=encoding, errors="replace") as stream:
            while chunk := stream.read(_CHUNK):
                good, bad, _ = chunk.partition("\ufffd")
                line += good.count("\n")
                if bad:
                    break
        name = encoding.removesuffix("-sig").upper()
        return at_line(self.path, line, f"the text is not valid {name}; save the file as UTF-8")


def read_text(path: str) -> str:
    """The whole of a small file."""
    text = ""
    for chunk in TextFile(path).chunks():
        text += chunk
        if len(text) > MAX_RECORD_CHARACTERS:
            raise SetupError(f"{path} is {TOO_LONG}")
    return text
