"""Our flags on Locust's command line, in its config files and in its web form."""

import sys
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

from locust import User, argument_parser

from loadtest.config.config_file import read_config
from loadtest.config.options import GROUPS, help_text
from servers.errors import SetupError

_STRAY_WORD = (
    "A word in the command belongs to no flag and names no user class. Write lists without "
    "spaces, as in 1,4,16, and put quotes around any value that has spaces."
)


def add_flags(parser: argument_parser.LocustArgumentParser, **_: object) -> None:
    for title, options in GROUPS.items():
        group = parser.add_argument_group(f"loadtest: {title}")
        for option in options:
            how: dict[str, Any] = {"metavar": option.metavar, "default": ""}
            if option.name == "header":
                how = {"metavar": option.metavar, "action": "append"}
            elif not option.metavar:
                how = {"action": "store_true"}
            action = group.add_argument(f"--{option.name}", help=help_text(option), **how)
            vars(action).update(include_in_web_ui=not option.private)
    # Locust's page and its channel to workers have no authentication.
    parser.set_defaults(web_host="127.0.0.1", master_bind_host="127.0.0.1", only_summary=True)
    # Abbreviations would turn '--api-key SECRET' into --api-key-env.
    parser.allow_abbrev = False
    refuse = parser.error

    def without_values(message: str) -> None:
        if message.startswith("unrecognized arguments: -"):
            message = f"unrecognized arguments: {message.split()[2].partition('=')[0]}"
        refuse(message)  # type: ignore[no-untyped-call]

    def without_stray_words(*args: Any, parse: Any = parser.parse_args, **named: Any) -> Any:
        """Locust takes them for user classes, repeats them, and exits 1."""
        options = parse(*args, **named)
        if set(options.user_classes) - _class_names(User):
            print(_STRAY_WORD, file=sys.stderr)
            sys.exit(2)
        return options

    parser.error = without_values  # type: ignore[method-assign]
    parser.parse_args = without_stray_words


def _class_names(base: type) -> set[str]:
    return {base.__name__}.union(*map(_class_names, base.__subclasses__()))


class ConfigParser(argument_parser.LocustConfigParser):
    """Locust's own reader passes over a TOML file with no [tool.locust] table in silence."""

    _locusts_own = argument_parser.LocustConfigParser

    def parse(self, stream: IO[str]) -> Any:
        if Path(stream.name).name == "pyproject.toml":
            return self._locusts_own().parse(stream)  # type: ignore[no-untyped-call]
        try:
            flags = read_config(stream.name)
        except SetupError as error:
            print(error, file=sys.stderr)
            sys.exit(2)
        return OrderedDict(
            (
                name,
                value.split("\n") if name == "header" and isinstance(value, str) else _text(value),
            )
            for name, value in flags.items()
        )


def _text(value: str | bool) -> str:
    return str(value).lower() if isinstance(value, bool) else value
