"""Real launches: each is a `loadtest run` with a folder of its own inside the tune's."""

import math
import re
import time
from pathlib import Path

from loadtest.config.credentials import read_credentials
from loadtest.config.options import OPTIONS, as_arguments
from loadtest.config.settings import Flags, Settings
from loadtest.report.screen import Screen
from loadtest.runs import folder
from loadtest.runs.records import RunEnded
from loadtest.tools.memory.launches import cannot_fit
from loadtest.tools.tuning.process import run_child
from loadtest.tools.tuning.reading import is_worth_reading, read_summary
from loadtest.tools.tuning.records import Trial, Tune
from loadtest.tools.tuning.space import TRAFFIC_FLAGS, adapter_of
from loadtest.tools.tuning.wording import name_of
from loadtest.verdict.summary import EXIT_SETUP, summarise
from servers.errors import SetupError

# A launcher's message ends with this many lines of the server's log.
_LINES_KEPT = 10


class RealLauncher:
    def __init__(self, tune: Tune, path: Path) -> None:
        self._tune, self._request, self._path = tune, tune.request, path
        self._refusals: list[str | None] = []

    def launch(self, trial: Trial, settings: Settings, limit_s: float) -> None:
        how_long = f", for up to {settings.time_budget:.0f} s of load" * settings.find_capacity
        Screen().say(f"{trial.role.capitalize()} of {name_of(trial)}{how_long}")
        adapter = adapter_of(settings)
        if adapter and (why := cannot_fit(adapter, settings.model or "", settings.server_args)):
            trial.result, trial.reason = "skipped", why
            return
        began = time.monotonic()
        name = f"{len(list(self._path.glob('*.log'))) + 1:02}-{trial.role}"
        run, output = self._path / name, self._path / f"{name}.log"
        arguments = [self._request.scenario, *_words(settings.flags), *self._request.locust_flags]
        code = run_child([*arguments, f"--out={run}"], output, limit_s, self._request.directory)

        started = (run / folder.RUN).exists()
        server_log = run / folder.SERVER_LOG
        trial.run = str(run) if started else None
        trial.log = str(server_log if server_log.exists() else output)
        if started:
            self._check_same_inputs(run, trial)
        summary = summarise(run) if started else None
        events = folder.Reader(run).events() if started else []
        load_s = max((e.at_s for e in events if isinstance(e, RunEnded)), default=math.inf)
        # A slow start took some of its search's time. That is no hang.
        hurried = code is None and trial.role == "trial" and load_s < settings.time_budget
        trial.seconds = round(time.monotonic() - began, 1)
        if summary and is_worth_reading(summary, hurried):
            read_summary(trial, summary, settings)
            trial.start_s = round(trial.seconds - load_s, 1)
            self._tune.simulated |= summary.server.simulated
        elif code is None:
            trial.reason = (
                f"It hung, or was too slow: it was stopped after {limit_s:.0f} s. "
                "If it is only slow to start, raise --time-budget."
            )
        else:
            trial.reason = summary.problem or "" if summary else _last_words(output)
        trial.reason = read_credentials(settings).redact(trial.reason)
        self._refuse_a_bad_command(trial, code, server_log)

    def _check_same_inputs(self, run: Path, trial: Trial) -> None:
        """Only a run sees all that its scenario reads, such as a module beside it."""
        first = next((earlier for earlier in self._tune.trials if earlier.run), None)
        before = self._path / Path(first.run or "").name if first else run
        if not (before / folder.RUN).exists():
            return
        old, new = (folder.Reader(path).run() for path in (before, run))
        changed = [
            f for f, was in old.scenario_digests.items() if new.scenario_digests.get(f, was) != was
        ]
        same_traffic = not trial.settings.keys() & TRAFFIC_FLAGS
        if same_traffic and old.digests.get("contents") not in (None, new.digests["contents"]):
            changed.append("An image, or a row of the dataset,")
        for what in changed:
            raise SetupError(f"{what} has changed since the tune began. Put it back, and resume.")

    def _refuse_a_bad_command(self, trial: Trial, code: int | None, server_log: Path) -> None:
        """If the first two candidates are refused in the same words, the fault is in neither."""
        refused = code == EXIT_SETUP and not server_log.exists()
        self._refusals.append(trial.reason if refused else None)
        if refused and self._refusals == [trial.reason] * 2:
            raise SetupError(trial.reason)


def _words(flags: Flags) -> list[str]:
    """A switch that is off is left out."""
    switches = {name for name in flags.keys() & OPTIONS if not OPTIONS[name].metavar}
    return as_arguments({n: v for n, v in flags.items() if n not in switches or v == "true"})


def _last_words(output: Path) -> str:
    """The run's own message, which is the last thing that it prints."""
    text = output.read_text(errors="replace")
    message = re.split(r"(?m)^(?:loadtest|locust: error): ", text)[-1]
    return "\n".join(message.strip().splitlines()[-_LINES_KEPT:]) or "It ended without a word."
