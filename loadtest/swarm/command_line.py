"""Our flags on Locust's command line, in its config files and in its web form."""

import sys
from argparse import SUPPRESS, Namespace
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any, NoReturn

from locust import User, argument_parser

from loadtest.config.argv import as_flags
from loadtest.config.config_file import read_config
from loadtest.config.options import GROUPS, OPTIONS, add_option
from loadtest.config.urls import HIDDEN
from loadtest.config.withholding import is_harmless
from loadtest.swarm import patches
from servers.errors import SetupError

_STRAY_WORD = (
    "A word in the command belongs to no flag and names no user class. Write lists without "
    "spaces, as in 1,4,16, and put quotes around any value that has spaces."
)
# How loadtest's own commands tell this process what it is for. They are not for users.
_OUR_OWN = {
    "adds-workers": "store_true",  # `loadtest run` may start more workers
    "added": "store_true",  # this is one of those
    "resume": "store",  # the folder of `loadtest resume`
    "ending-to": "store",  # the file that `loadtest.run()` reads
    "caller": "store",  # the process of `loadtest.run()` or a tune, which the load must not outlive
}
# Locust's flags for what loadtest does itself, with the value that each has when left out.
_LOCUSTS_UNUSED = {"tags": None, "exclude-tags": None, "stop-timeout": 0, "exit-code-on-error": 1}

_parsers: list[argument_parser.LocustArgumentParser] = []


def add_flags(parser: argument_parser.LocustArgumentParser, **_: object) -> None:
    _parsers[:] = [parser]
    for title, options in GROUPS.items():
        group = parser.add_argument_group(f"loadtest: {title}")
        for option in options:
            patches.show_in_web_form(add_option(group, option), not option.private)
    for name, action in _OUR_OWN.items():
        hidden = parser.add_argument(f"--loadtest-{name}", action=action, help=SUPPRESS)
        patches.show_in_web_form(hidden, False)
    # Locust's page and its channel to workers have no authentication.
    parser.set_defaults(web_host="127.0.0.1", master_bind_host="127.0.0.1", only_summary=True)
    # Abbreviations would turn '--api-key SECRET' into --api-key-env.
    parser.allow_abbrev = False
    patches.wrap_parser(parser, _without_values, _refuse_stray_words)


def given_flags(options: Namespace) -> dict[str, str]:
    """The flags that were given, as text. The web form sends those left blank as empty text."""
    values = {name: getattr(options, option.field, None) for name, option in OPTIONS.items()}
    flags = as_flags(values | {"host": options.host})
    return {name: text for name, text in flags.items() if text or options.headless}


def unused_locust_flags(options: Namespace) -> list[str]:
    values = {name: getattr(options, name.replace("-", "_")) for name in _LOCUSTS_UNUSED}
    return [name for name, value in values.items() if str(value) != str(_LOCUSTS_UNUSED[name])]


def scenario_options(options: Namespace) -> tuple[dict[str, list[str]], dict[str, str]]:
    """The locustfile's own flags, where they are set: their words, and the texts withheld."""
    ours = {option.field for option in OPTIONS.values()}
    words, withheld = {}, {}
    for action in patches.added_options(_parsers[0]):
        value, name = getattr(options, action.dest, None), action.option_strings[-1].lstrip("-")
        if action.dest in ours or name.startswith("loadtest-") or value == action.default:
            continue
        flag, items = action.option_strings[-1], value if isinstance(value, list) else [value]
        harmless = action.choices or all(is_harmless(name, str(item)) for item in items)
        if action.nargs == 0:
            words[name] = [flag]
        elif len(items) == 1 and harmless:
            words[name] = [f"{flag}={items[0]}"]
        else:
            words[name], withheld[name] = [f"{flag}={HIDDEN}"], " ".join(map(str, items))
    return words, withheld


def refuse(message: str) -> NoReturn:
    print(message, file=sys.stderr)
    sys.exit(2)


def _without_values(message: str) -> str:
    """The value of a mistyped flag may be a key."""
    if message.startswith("unrecognized arguments: -"):
        return f"unrecognized arguments: {message.split()[2].partition('=')[0]}"
    return message


def _refuse_stray_words(options: Namespace) -> None:
    """Locust takes them for user classes, repeats them, and exits 1."""
    if set(options.user_classes) - _class_names(User):
        refuse(_STRAY_WORD)


def _class_names(base: type) -> set[str]:
    return {base.__name__}.union(*map(_class_names, base.__subclasses__()))


class ConfigParser(patches.LocustsConfigParser):
    """Locust's own reader passes over a TOML file with no [tool.locust] table in silence."""

    def parse(self, stream: IO[str]) -> Any:
        if Path(stream.name).name == "pyproject.toml":
            return super().parse(stream)  # type: ignore[no-untyped-call]
        try:
            flags = read_config(stream.name)
        except SetupError as error:
            refuse(str(error))
        return OrderedDict(
            (name, str(value).lower() if isinstance(value, bool) else value)
            for name, value in flags.items()
        )
