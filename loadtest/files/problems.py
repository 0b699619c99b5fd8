"""The limits on a file, and the wording shared by every message about one."""

from collections.abc import Sequence

from servers.errors import SetupError

MAX_RECORD_CHARACTERS = 16_000_000
MAX_NESTING = 64
# A small archive can unpack to any size.
MAX_UNPACKED_BYTES = 4 << 30

TOO_LONG = f"longer than the limit of {MAX_RECORD_CHARACTERS:,} characters"
TOO_BIG = f"unpacks to more than the limit of {MAX_UNPACKED_BYTES >> 30} GiB; give a sample of it"
TOO_DEEP = f"the data is nested deeper than the limit of {MAX_NESTING} levels"


def at_line(path: str, line: int, cause: str) -> SetupError:
    return SetupError(f"{path}, line {line}: {cause}")


def shown(value: object) -> str:
    """A user's value for a message: short, quoted, and with control characters escaped."""
    text = repr(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def listed(values: Sequence[object], most: int = 5) -> str:
    text = ", ".join(shown(value) for value in values[:most])
    return text if len(values) <= most else f"{text} and {len(values) - most:,} more"


def lines_named(lines: Sequence[int]) -> str:
    return f"{'line' if len(lines) == 1 else 'lines'} {listed(lines)}"


def too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        level = [
            child
            for item in level
            if isinstance(item, dict | list)
            for child in (item.values() if isinstance(item, dict) else item)
        ]
        if not level:
            return False
    return any(isinstance(item, dict | list) for item in level)
