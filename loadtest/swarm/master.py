"""Fitting runs into Locust's life on the master: start, stop, signals and the exit code."""

import signal
from typing import Any

import gevent
from locust import LoadTestShape
from locust.env import Environment

from loadtest.analysis.summary import EXIT_NO_CONCLUSION
from loadtest.credentials import public_url
from loadtest.observer import Observer
from loadtest.options import OPTIONS
from loadtest.report.progress import Progress
from loadtest.swarm.crew import Crew
from loadtest.swarm.messages import REPORT
from loadtest.swarm.run import LoadRun
from loadtest.swarm.scenario import Scenario, given_flags, read_scenario


class Master:
    def __init__(self, environment: Environment) -> None:
        assert environment.runner and environment.parsed_options
        self._environment, self._options = environment, environment.parsed_options
        self._run: LoadRun | None = None
        self._crew = Crew(environment.runner)
        self._observers: list[Observer] = [Progress()]
        # Taken now: Locust later fills in -u, and shows and sends whatever stays in its options.
        self._users, self._run_time_s = self._options.num_users, self._options.run_time
        self._given = given_flags(self._options)
        self._options.run_time = None
        self._hide_private_flags()
        self._add_live_views()

        environment.process_exit_code = EXIT_NO_CONCLUSION
        environment.shape_class = _UntilDone(self)
        environment.shape_class.runner = environment.runner
        environment.runner.register_message(
            REPORT, lambda msg, **_: self._crew.receive(msg.node_id, msg.data)
        )
        events: Any = environment.events
        events.test_stopping.add_listener(lambda **_: self._finish("It was stopped."))
        events.quitting.add_listener(lambda **_: self._finish("It was interrupted."))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN or number == signal.SIGINT:
                gevent.signal_handler(number, self._on_signal)

    def _add_live_views(self) -> None:
        """Imported only when wanted, to keep a plain run's start quick."""
        if "metrics-port" in self._given:
            from loadtest.telemetry.exporter import Exporter

            self._observers.append(exporter := Exporter())
            events: Any = self._environment.events
            events.quit.add_listener(lambda **_: exporter.close())
        if self._environment.web_ui:
            from loadtest.swarm.web import attach

            self._observers.append(attach(self._environment))

    def tick(self, first: bool) -> bool:
        """Called by Locust about once a second. False once the run is over."""
        if first:
            self._environment.process_exit_code = EXIT_NO_CONCLUSION
            self._run = LoadRun(
                self._scenario,
                self._crew,
                self._observers,
                self._options.processes,
                self._run_time_s,
            )
            self._run.greenlet.link(self._take_exit_code)
            return True
        assert self._run
        self._run.greenlet.join(timeout=1)
        return not self._run.greenlet.ready()

    def _take_exit_code(self, _: object = None) -> None:
        if self._run:
            self._environment.process_exit_code = self._run.exit_code

    def _scenario(self) -> Scenario:
        """The web form may change any flag that is not private."""
        flags = given_flags(self._options)
        private = {name for name, option in OPTIONS.items() if option.private}
        flags = {name: text for name, text in flags.items() if name not in private}
        flags |= {name: text for name, text in self._given.items() if name in private}
        if "host" in self._given and flags.get("host") == public_url(self._given["host"]):
            flags["host"] = self._given["host"]
        self._hide_private_flags()
        return read_scenario(self._environment, flags, self._users, self._run_time_s)

    def _hide_private_flags(self) -> None:
        for option in OPTIONS.values():
            if option.private:
                setattr(self._options, option.field, None)
        if self._options.host:
            self._options.host = self._environment.host = public_url(self._options.host)

    def _finish(self, reason: str) -> None:
        if self._run and not self._run.greenlet.ready():
            self._run.interrupt(reason)
            self._run.greenlet.join()
        self._take_exit_code()

    def _on_signal(self) -> None:
        self._finish("It was interrupted.")
        main: Any = gevent.get_hub().parent
        if not self._options.headless:
            gevent.kill(main, KeyboardInterrupt)
        elif (
            not self._run
        ):  # still waiting for workers; once a run has ended, Locust quits by itself
            gevent.kill(main, SystemExit(EXIT_NO_CONCLUSION))


class _UntilDone(LoadTestShape):
    """Asks Locust for no users, for as long as the run lasts."""

    def __init__(self, master: Master) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._master = master

    def tick(self) -> tuple[int, float] | None:
        assert self.runner
        return (0, 1) if self._master.tick(first=self.runner.shape_last_tick is None) else None
