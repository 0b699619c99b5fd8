"""What a file, a page or the workers' channel may hold of the flags.

A key can hide under any name, so no list of dangerous names is enough. A value is recorded only if
it is known to be harmless, and is otherwise withheld:

    --server-args '-np 8 -hft hf_abc'     -np 8 -hft '***'
    --extra-body '{"top_k": 5, "u": "x"}' {"top_k": 5, "u": "***"}
    --header 'X-Key: ${NAME}'             as it is, since each process fills the variable in
"""

import json
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

from loadtest.config.options import OPTIONS
from loadtest.config.settings import Flags
from loadtest.config.targets import targets_text
from loadtest.config.urls import HARMLESS_IN_A_QUERY, HIDDEN, full_url, public_url
from servers.errors import SetupError

VARIABLE = re.compile(r"\$\{(\w+)\}")
_SECRET_NAME = re.compile(r"key|token(?!s|izer)|secret|passw|credential|auth|cookie|sig", re.I)
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
# An amount, a list of them or an IP address. A longer run of digits could be a key.
_NUMBERS = re.compile(r"-?\d{1,12}([.,:x]\d{1,12})*[A-Za-z]{0,3}")
_PLAIN_WORD = re.compile(
    r"auto|on|off|true|false|none|all|localhost|(b?fp?|int|i?q)\d+\w{0,5}", re.I
)
_WORD = re.compile(r"[a-z_-]{1,12}")  # such as `linear`, after a flag that is spelt out
# A server's flag or a field that ends like this names one of its own choices, or a model.
_NAMES_A_CHOICE = re.compile(
    r"(type|quantization|parser|backend|format|mode|policy|method|model|name|alias|template|"
    r"revision|tokenizer|repo|task|runner|provider|precision|preprocess|output|level|effort)$"
)
# Fields of a request whose texts shape the answer.
_SHAPES_AN_ANSWER = re.compile(
    r"response_format|tools|tool_choice|stop|structured_outputs|guided_\w+|json_schema|grammar|"
    r"chat_template_kwargs|verbosity|service_tier"
)
_ONLY_VARIABLES = re.compile(rf"((Bearer|Basic|Token) )?({VARIABLE.pattern})+", re.I)

Hide = Callable[[str], str]  # is given each text that is withheld, and returns what stands for it


def public_flags(flags: Flags) -> dict[str, str]:
    """The flags as they may be recorded."""
    return {n: _public(n, text, lambda _: HIDDEN) for n, text in flags.items() if n != "out"}


def withheld_flags(flags: Flags) -> dict[str, str]:
    """Those that `public_flags` does not give whole."""
    return {n: flags[n] for n, text in public_flags(flags).items() if text != flags[n]}


def withheld_texts(flags: Flags) -> list[str]:
    """Each text that `public_flags` leaves out, so that no log repeats it."""
    texts: list[str] = []

    def note(text: str) -> str:
        texts.append(text)
        return HIDDEN

    for name, text in flags.items():
        _public(name, text, note)
    return texts


def require_again(withheld: Iterable[str], given: Collection[str], folder: object) -> None:
    """For `resume`, of a run or a tune."""
    for name in withheld:
        if name not in given:
            raise SetupError(
                f"--{name} may hold a key, so the folder does not keep it. Give it again, as it "
                f"was: loadtest resume {folder} --{name} ..."
            )


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def without_keys(value: object) -> object:
    """A request's body without what stands under a name such as `api_key`. For --save-text."""
    if isinstance(value, Mapping):
        return {n: HIDDEN if is_secret_name(str(n)) else without_keys(v) for n, v in value.items()}
    return [*map(without_keys, value)] if isinstance(value, list) else value


def _public(name: str, text: str, hide: Hide) -> str:
    if name == "host":
        return _address(text, hide)
    if name in ("server-metrics-url", "gpu-metrics-url"):
        return ",".join(_address(url, hide) for url in text.split(","))
    if name == "target":
        whole = OPTIONS[name].parse(text)
        shown = {t: {n: _public(n, x, hide) for n, x in own.items()} for t, own in whole.items()}
        return text if shown == whole else targets_text(shown)
    if name == "header":
        return "\n".join(_header(line, hide) for line in text.split("\n"))
    if name == "extra-body":
        return _json(text, hide)
    return _arguments(text, hide) if name == "server-args" else text


def _address(url: str, hide: Hide) -> str:
    parts = urlsplit(full_url(url.strip()))
    shown, _, harmless = public_url(url).partition("?")
    if login := unquote(parts.password or parts.username or ""):
        shown = re.sub(r"^(\w+://)?", rf"\g<0>{hide(login)}@", shown)
    fields = parse_qsl(parts.query, keep_blank_values=True)
    # A field with no value may be the key itself.
    hidden = [
        f"{name}={hide(value)}" if value else hide(name)
        for name, value in fields
        if name not in HARMLESS_IN_A_QUERY
    ]
    return "?".join(filter(None, [shown, "&".join(filter(None, [harmless, *hidden]))]))


def _header(line: str, hide: Hide) -> str:
    name, _, value = line.partition(":")
    return line if _ONLY_VARIABLES.fullmatch(value.strip()) else f"{name}: {hide(value.strip())}"


def _json(text: str, hide: Hide) -> str:
    def public(value: object, name: str) -> object:
        if _SHAPES_AN_ANSWER.fullmatch(name):
            return value
        if isinstance(value, dict):
            return {n: public(v, name if is_secret_name(name) else n) for n, v in value.items()}
        if isinstance(value, list):
            return [public(item, name) for item in value]
        return hide(value) if isinstance(value, str) and not is_harmless(name, value) else value

    try:
        document = json.loads(text)
        shown = public(document, "")
    except (ValueError, RecursionError):
        return hide(text)
    return text if shown == document else json.dumps(shown)


def _arguments(text: str, hide: Hide) -> str:
    """Every word up to the next flag is a value of the last one, as in `--api-key A B`."""
    words, shown, flag = list(OPTIONS["server-args"].parse(text)), [], ""
    for word in words:
        name, equals, value = word.partition("=")
        if _FLAG.fullmatch(name):
            flag, opening = name, name + equals
        else:
            opening, value = "", word
        if value.startswith("{") and not is_secret_name(flag):
            value = _json(value, hide)
        elif value and not is_harmless(flag, value):
            value = hide(value)
        shown.append(opening + value)
    return text if shown == words else shlex.join(shown)


def is_harmless(name: str, value: str) -> bool:
    if is_secret_name(name) or re.search(r"[@?]", value):  # an address may hold a password
        return False
    if _NUMBERS.fullmatch(value) or _PLAIN_WORD.fullmatch(value) or _NAMES_A_CHOICE.search(name):
        return True
    if name.startswith("--") and _WORD.fullmatch(value):
        return True
    try:
        return Path(value).expanduser().exists()
    except (OSError, ValueError, RuntimeError):
        return False
