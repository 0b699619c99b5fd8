"""The run folders that a plan names, each judged once however many cases use it."""

import os
from functools import cache
from pathlib import Path

from loadtest.figures.schema import Summary
from loadtest.verdict.pipeline import one_server
from loadtest.verdict.summary import as_last_judged
from servers.errors import SetupError


class Runs:
    def __init__(self, plans_folder: Path) -> None:
        self._plans_folder = plans_folder
        self._judged = cache(lambda run, **flags: as_last_judged(self.folder(run), flags or None))

    def folder(self, run: str) -> Path:
        path = os.path.expanduser(run.strip())  # noqa: PTH111 - Path's may raise
        return self._plans_folder / path

    def as_last_judged(self, run: str, key: str, **flags: str) -> Summary:
        """`key` is the table that names the run. `flags` replace the run's own."""
        try:
            return one_server(self._judged(run, **flags), "A budget")
        except SetupError as error:
            raise SetupError(f"{key}.run: {error}") from None
