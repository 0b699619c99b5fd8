"""One run on the master, from its flags to its reports and exit code."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path

import gevent
import msgspec

from loadtest.analysis.figures import Summary
from loadtest.analysis.summary import EXIT_NO_CONCLUSION, EXIT_SETUP, exit_code, summarise
from loadtest.config.credentials import Credentials, public_flags, read_credentials
from loadtest.config.settings import check_run, parse_settings
from loadtest.engine.observer import Observer
from loadtest.runs import folder, provenance
from loadtest.runs.records import FORMAT, Run
from loadtest.swarm.conductor import Conductor
from loadtest.swarm.crew import Crew
from loadtest.swarm.messages import Dismiss, Job
from loadtest.swarm.scenario import Scenario
from loadtest.swarm.setup import set_up
from servers.errors import SetupError


class _Interrupted(BaseException):
    """Thrown into a run that has not begun its load."""


class LoadRun:
    """Starts at once, in a greenlet. `run_time_s` is Locust's -t."""

    def __init__(
        self,
        scenario: Callable[[], Scenario],
        crew: Crew,
        observers: Sequence[Observer],
        processes: int | None,
        run_time_s: int | None,
    ) -> None:
        self._scenario, self._crew, self._observers = scenario, crew, observers
        self._processes, self._run_time_s = processes, run_time_s
        self._credentials = Credentials({}, ())
        self._conductor: Conductor | None = None
        self._path: Path | None = None
        self._setting_up = False
        self._interrupted: str | None = None
        self.exit_code = EXIT_NO_CONCLUSION
        self.greenlet = gevent.spawn(self._run)

    def interrupt(self, reason: str) -> None:
        self._interrupted = reason
        if self._conductor:
            self._conductor.cut_short(reason)
        elif self._setting_up:
            self._setting_up = False
            self.greenlet.kill(_Interrupted, block=False)

    def _run(self) -> None:
        summary = problem = None
        try:
            with ExitStack() as cleanup:
                problem = self._load(cleanup)
            summary = self._report(problem)
            problem = None
        except SetupError as error:
            self.exit_code, problem = EXIT_SETUP, str(error)
        except _Interrupted:
            problem = "Stopped before any load was sent."
        except OSError as error:
            self.exit_code = EXIT_NO_CONCLUSION if self._conductor else EXIT_SETUP
            problem = f"{error.strerror} ({error.filename or 'while starting'})."
        except Exception as error:
            logging.getLogger(__name__).exception("loadtest failed; please report this")
            problem = f"loadtest failed with {error!r}."
        if self._path and not self._conductor:
            folder.release_folder(self._path)
        for observer in self._observers:
            try:
                observer.run_ended(summary, problem and self._credentials.redact(problem))
            except Exception:  # one view's fault must not leave the others waiting
                logging.getLogger(__name__).exception("loadtest failed; please report this")

    def _load(self, cleanup: ExitStack) -> str | None:
        if self._interrupted:
            raise _Interrupted
        self._setting_up = True
        try:
            scenario = self._scenario()
            settings = parse_settings(scenario.flags)
            check_run(settings, scenario.kind, scenario.pattern)
            self._credentials = read_credentials(settings)
            for observer in self._observers:
                observer.configured(settings)
            path = self._path = folder.claim_folder(settings.out, scenario.name)
            setup = set_up(scenario, settings, self._credentials, path, cleanup, self._say)
            cleanup.callback(self._crew.tell, Dismiss())
            self._brief_workers(setup.job)
        finally:
            self._setting_up = False
        flags = public_flags(settings.flags, self._credentials)
        run = Run(
            format=FORMAT,
            name=path.name,
            started_at=datetime.now().astimezone().isoformat(timespec="seconds"),
            scenario=scenario.name,
            kind=scenario.kind,
            pattern=scenario.pattern,  # type: ignore[arg-type]
            flags=flags,
            seed=setup.job.seed,
            command=provenance.command(scenario.file, flags, self._processes),
            server=setup.server,
            versions=provenance.versions(),
            hardware=provenance.hardware(),
            warnings=[self._credentials.redact(warning) for warning in setup.warnings],
        )
        folder.write_json(path / folder.RUN, run)
        for observer in self._observers:
            observer.run_began(run, settings, path)
        # Where -t is the stage's window, it is not also a limit on the whole run.
        deadline_s = None if settings.stage_time == self._run_time_s else self._run_time_s
        self._conductor = Conductor(
            setup, run, settings, path, self._crew, self._observers, deadline_s
        )
        if self._interrupted:
            self._conductor.cut_short(self._interrupted)
        return self._conductor.conduct()

    def _say(self, step: str) -> None:
        for observer in self._observers:
            observer.preparing(step)

    def _brief_workers(self, job: Job) -> None:
        crew = self._crew
        crew.enlist()
        if not crew.members:
            raise SetupError("No worker is connected. Start one with 'locust -f FILE --worker'.")
        for index, name in enumerate(crew.members):
            crew.tell(msgspec.structs.replace(job, worker=index, workers=len(crew.members)), name)
        while not all(member.ready for member in crew.members.values()):
            gevent.sleep(0.005)
            if lost := crew.lost(reporting=False):
                raise SetupError(f"The worker {lost[0].name} was lost while it got ready.")
        for member in crew.members.values():
            if member.ready and (problem := member.ready.problem):
                if not crew.local:
                    images = " Workers need the images at the same path." if job.images else ""
                    problem = f"On the worker {member.name}: {problem}{images}"
                raise SetupError(problem)

    def _report(self, problem: str | None) -> Summary:
        from loadtest.report.files import write_reports  # not before the load, which it would delay

        assert self._path
        # In a thread, so that a long run's report does not silence the heartbeats.
        in_thread = gevent.get_hub().threadpool.apply
        summary: Summary = in_thread(summarise, (self._path, None, problem))
        self.exit_code = exit_code(summary)
        if failure := in_thread(write_reports, (self._path, summary)):
            summary.warnings.append(failure)
            self.exit_code = EXIT_NO_CONCLUSION
        return summary
