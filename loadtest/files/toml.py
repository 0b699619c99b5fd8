"""TOML, with errors that name and quote the line."""

import re
import tomllib
from typing import Any

from loadtest.files.problems import MAX_NESTING, TOO_DEEP, at_line, shown, too_deep
from loadtest.files.text import read_text
from servers.errors import SetupError

_STRING_OR_COMMENT = r'"""[\s\S]*?"""|' r"'''[\s\S]*?'''|" r'"(?:[^"\\\n]|\\.)*+"|' r"'[^'\n]*'|#.*"
_TYPED_BY_HAND = re.compile(rf"{_STRING_OR_COMMENT}|(\xa0|\b(?:True|TRUE|False|FALSE)\b)")
# tomllib takes quadratic time over a dotted key.
_DEEP_KEY = re.compile(rf"^[ \t\[]*+(?:[\w\"' -]++\.){{{MAX_NESTING}}}", re.MULTILINE)
_CURES = {
    "Cannot overwrite a value": "this key is set twice; keep one",
    "Invalid value": 'the value is not valid TOML; text needs straight quotes, as in key = "30s"',
    "Expected newline": 'the value is not valid TOML; text needs quotes, as in key = "30s"',
    "Unescaped": "a backslash starts an escape; put a Windows path in 'single quotes'",
    "Invalid hex": "a backslash starts an escape; put a Windows path in 'single quotes'",
}


def read_toml(path: str) -> dict[str, Any]:
    return parse_toml(read_text(path), path)


def parse_toml(text: str, path: str) -> dict[str, Any]:
    if deep := _DEEP_KEY.search(text):
        raise at_line(path, text.count("\n", 0, deep.start()) + 1, TOO_DEEP)
    try:
        document = tomllib.loads(_TYPED_BY_HAND.sub(_tidy, text))
    except RecursionError:
        raise SetupError(f"{path}: {TOO_DEEP}") from None
    except ValueError as error:
        lines = text.rstrip().split("\n")
        cause, _, place = str(error).partition(" (at ")
        found = re.match(r"line (\d+)", place)
        line = min(int(found[1]), len(lines)) if found else len(lines)
        cure = next((cure for start, cure in _CURES.items() if cause.startswith(start)), None)
        # Only the key is quoted, because the value may be a secret.
        key = shown(re.split("[=:]", lines[line - 1])[0].strip())
        raise at_line(path, line, f"at {key}, {cure or f'not valid TOML: {cause}'}") from None
    if too_deep(document):
        raise SetupError(f"{path}: {TOO_DEEP}")
    return document


def _tidy(match: re.Match[str]) -> str:
    """Outside strings, `True` and a no-break space pasted from a web page have one meaning."""
    return match[1].lower().replace("\xa0", " ") if match[1] else match[0]
