"""The one place where bytes become text. Every kind of line end becomes a line feed.

filetype says what a file is, and charset-normalizer which encoding it has. A file is read a block
at a time, so its size costs no memory.
"""

import codecs
import gzip
import io
import math
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import charset_normalizer
import filetype

from loadtest.files.problems import (
    MAX_RECORD_CHARACTERS,
    MAX_UNPACKED_BYTES,
    TOO_BIG,
    TOO_LONG,
    at_line,
)
from servers.errors import SetupError

_BLOCK_BYTES = 1 << 18
# The documented encodings, the likeliest first.
_ENCODINGS = ["utf_8", "cp1252", "utf_16", "utf_32", "utf_16_le", "utf_16_be"]
# Another script's code page, read as Windows-1252, scores above this on the library's scale.
_MOST_CHAOS = 0.5
_SAVE_AS_UTF8 = "save the file as UTF-8"
# No text holds a NUL. Bytes that cannot be decoded become one, so one check finds either's line.
codecs.register_error("as_nul", lambda error: ("\0", error.end))


def first_bytes(path: str) -> bytes:
    """Enough to tell what kind of file this is."""
    file = Path(path).expanduser()
    try:
        if not file.is_file():
            file.stat()
            kind = "a folder" if file.is_dir() else "a pipe or device"
            raise SetupError(f"{path} is {kind}; give the path of a saved file")
        with file.open("rb") as stream:
            return stream.read(8192)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}; check the path") from None


class Source:
    """A user's file, and the warnings about it."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.warnings: list[str] = []
        # Under `rows.csv.gz`, it is `.csv` that says what the user meant.
        self.suffix = Path(path.lower().removesuffix(".gz")).suffix

    def warn(self, text: str) -> None:
        self.warnings.append(f"{self.path}: {text}")


class TextFile(Source):
    """Text, gzipped or not, whose encoding is known. It can be read many times."""

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._gzipped = filetype.guess_extension(first_bytes(path)) == "gz"
        first = next(self._blocks(), b"")
        _refuse_other_kinds(path, first)
        # ASCII is the same in UTF-8 and Windows-1252, so it cannot tell them apart.
        self._encoding = _encoding_of(next((b for b in self._blocks() if not b.isascii()), first))
        if self._encoding == "cp1252":
            self.warn(f"not UTF-8, so read as Windows-1252; if accents look wrong, {_SAVE_AS_UTF8}")

    def chunks(self) -> Iterator[str]:
        line = 1
        decoder = codecs.getincrementaldecoder(self._encoding)(errors="as_nul")
        decode = io.IncrementalNewlineDecoder(decoder, translate=True).decode
        for block in chain(self._blocks(), [bytearray()]):
            text, nul, _ = decode(block, final=not block).partition("\0")
            line += text.count("\n")
            if nul:
                cause = f"the text has a NUL, or an encoding that cannot be read; {_SAVE_AS_UTF8}"
                raise at_line(self.path, line, cause)
            if text:
                yield text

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

    def _blocks(self) -> Iterator[bytearray]:
        """Each ends with an ASCII byte, and so with a whole character."""
        file = Path(self.path).expanduser()
        try:
            with gzip.open(file) if self._gzipped else file.open("rb") as stream:
                while block := bytearray(stream.read(_BLOCK_BYTES)):
                    while not block[-1:].isascii() and (more := stream.read(64)):
                        block += more
                        if len(block) > 4 * MAX_RECORD_CHARACTERS:
                            raise SetupError(f"{self.path} has a line {TOO_LONG}")
                    if self._gzipped and stream.tell() > MAX_UNPACKED_BYTES:
                        raise SetupError(f"{self.path} {TOO_BIG}")
                    yield block
        except (OSError, EOFError, zlib.error) as error:
            raise SetupError(f"cannot read {self.path}: {error}; is the file cut off?") from None


def _encoding_of(sample: bytes | bytearray) -> str:
    """UTF-8 stands for "none of ours" too, since reading it so names the line at fault."""
    # With no threshold, the library keeps odd but valid text, such as a line of formulae.
    matches = charset_normalizer.from_bytes(
        sample, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    # Its own first choice for the UTF-8 of "₹500" is Windows-1252, so it only settles UTF-16's
    # byte order, which takes zero bytes to tell.
    match = min(
        matches, key=lambda m: 0 if 0 in sample else _ENCODINGS.index(m.encoding), default=None
    )
    if match is None or match.encoding == "utf_8":
        return "utf-8-sig"
    return match.encoding if 0 in sample or match.bom or match.chaos < _MOST_CHAOS else "utf-8-sig"


def _refuse_other_kinds(path: str, start: bytes | bytearray) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise SetupError(f"{path} is a Git LFS pointer, not the data; run `git lfs pull`")
    kind = filetype.guess(start)
    # Signatures are short, and a prompt about a BMW starts like a bitmap. Text has no zero byte.
    if kind and (0 in start or kind.extension in ("pdf", "rtf")):
        raise SetupError(
            f"{path} is a .{kind.extension} file ({kind.mime}), where text is needed; "
            "unpack it, or save its content as UTF-8 text"
        )


def read_text(path: str) -> str:
    """The whole of a small file."""
    text = ""
    for chunk in TextFile(path).chunks():
        text += chunk
        if len(text) > MAX_RECORD_CHARACTERS:
            raise SetupError(f"{path} is {TOO_LONG}")
    return text
