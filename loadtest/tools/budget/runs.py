"""The run folders that a plan names, each judged once however many cases use it."""

from pathlib import Path

from loadtest.figures.schema import Summary
from loadtest.verdict.pipeline import one_server
from loadtest.verdict.summary import as_last_judged
from servers.errors import SetupError


class Runs:
    def __init__(self) -> None:
        self._judged: dict[tuple[Path, str | None], Summary] = {}

    def as_last_judged(self, folder: Path, key: str, slo: str | None = None) -> Summary:
        """`key` is the table that names the folder. `slo` replaces the run's own."""
        if (folder, slo) not in self._judged:
            try:
                summary = as_last_judged(folder, {"slo": slo} if slo else None)
                self._judged[folder, slo] = one_server(summary, "A budget")
            except SetupError as error:
                raise SetupError(f"{key}.run: {error}") from None
        return self._judged[folder, slo]
