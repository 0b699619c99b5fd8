"""Flags from a command line, for the verbs that take them without running Locust."""

import argparse
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from loadtest.config.config_file import read_config
from loadtest.config.options import GROUPS, OPTIONS, add_option
from servers.errors import SetupError


def add_flag(
    parser: argparse.ArgumentParser,
    names: str,
    metavar: str,
    parse: Callable[[str], object],
    about: str,
    default: str | None = None,
) -> None:
    """One of a verb's own, under one name or several. `parse` is like those of `units`."""

    def read(text: str) -> object:
        try:
            return parse(text)
        except ValueError as expected:
            raise SetupError(f"{names.split()[0]} takes {expected}, not '{text}'.") from None

    about = (about + (f" Default: {default}." if default else "")).replace("%", "%%")
    parser.add_argument(*names.split(), metavar=metavar, type=read, help=about, default=default)


def add_run_flags(parser: argparse.ArgumentParser, hidden: Collection[str] = ()) -> None:
    parser.allow_abbrev = False  # or '--api-key SECRET' would be taken for --api-key-env
    parser.add_argument(
        "--host",
        "-H",
        metavar="URL",
        help="A running server. Without it or --launch, a bundled one starts.",
    )
    parser.add_argument("--config", metavar="PATH", help="A file of flags. These win over it.")
    for title, options in GROUPS.items():
        group = parser.add_argument_group(title)
        for option in options:
            action = add_option(group, option)
            action.help = argparse.SUPPRESS if option.name in hidden else action.help


def flags_of(parsed: argparse.Namespace) -> dict[str, str]:
    """Those that were given, as text, from a parser that had `add_run_flags`."""
    in_file = read_config(parsed.config) if parsed.config else {}
    if unknown := sorted(in_file.keys() - OPTIONS.keys() - {"host"}):
        raise SetupError(f"{parsed.config} sets '{unknown[0]}', which this verb does not take.")
    typed = {name: getattr(parsed, option.field) for name, option in OPTIONS.items()}
    return as_flags(in_file) | as_flags(typed | {"host": parsed.host})


def read_flags(argv: Sequence[str]) -> dict[str, str]:
    parser = argparse.ArgumentParser(add_help=False, exit_on_error=False)
    add_run_flags(parser)
    try:
        parsed, others = parser.parse_known_args(argv)
    except argparse.ArgumentError as error:
        raise SetupError(f"{error}.") from None
    if others:
        # A value is not repeated, since it may be a key.
        what = others[0].partition("=")[0] if others[0].startswith("-") else "A word of the command"
        raise SetupError(f"{what} is not a flag of a run. 'loadtest run --help' lists them.")
    return flags_of(parsed)


def as_flags(values: Mapping[str, Any]) -> dict[str, str]:
    """A switch that is on reads "true". An empty --slo is kept, for the run to refuse."""
    texts = {name: "true" if v is True else v.strip() for name, v in values.items() if v or v == ""}
    return {name: text for name, text in texts.items() if text or name == "slo"}
