"""Tells `loadtest.run()`, in another process, where its run went or why it did not start."""

import json
from pathlib import Path

from loadtest.config.settings import Settings
from loadtest.engine.observer import Observer
from loadtest.figures.schema import Summary
from loadtest.runs.records import Run


class EndingNote(Observer):
    def __init__(self, note: Path) -> None:
        self._note, self._began = note, False

    def run_began(self, run: Run, settings: Settings, folder: Path) -> None:
        self._began = True
        self._note.write_text(json.dumps({"folder": str(folder)}))

    def run_ended(self, summary: Summary | None, problem: str | None) -> None:
        if not self._began:
            self._note.write_text(json.dumps({"problem": problem}))
