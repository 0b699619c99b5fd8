"""What the command lines of the servers that we ship have in common."""

import argparse
from collections.abc import Callable
from typing import Any, NoReturn

from servers.errors import SetupError


class Flags(argparse.ArgumentParser):
    """Those of `loadtest serve NAME`. A mistake in them is one line, as any failed start is."""

    def __init__(self, name: str, description: str, port: int = 8000) -> None:
        super().__init__(f"loadtest serve {name}", description=description, allow_abbrev=False)
        self.add("host", "ADDRESS", "the address to listen on", "127.0.0.1")
        self.add("port", "N", "the port to listen on", port, type=between(int, 0, 65535))

    def add(
        self, name: str, value: str | None, text: str, default: Any = None, **more: Any
    ) -> None:
        text += "" if default is None else f" (default: {default})"
        self.add_argument(f"--{name}", metavar=value, default=default, help=text, **more)

    def error(self, message: str) -> NoReturn:
        raise SetupError(f"{message}. `{self.prog} --help` lists the flags.")


def between(kind: Callable[[str], float], least: int, most: int = 10**12) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= kind(text) <= most:
            raise argparse.ArgumentTypeError(f"{text} is not between {least} and {most:,}")
        return kind(text)

    return number
