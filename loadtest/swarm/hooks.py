"""Where loadtest joins Locust. Nothing is started at import, because --processes forks after it."""

import fcntl
import os
import resource
import signal
import sys
from contextlib import suppress
from typing import Any

import gevent
from locust import events
from locust.env import Environment
from locust.runners import WorkerRunner

from loadtest.swarm import command_line, patches
from loadtest.swarm.master import Master
from loadtest.swarm.messages import ORDER, REPORT, Dismiss, pack, unpack_order
from loadtest.swarm.users import our_classes
from loadtest.swarm.worker import Worker

_MOST_OPEN_FILES, _EXPECTED_FILES = 1 << 20, 1 << 14
_MASTER_SILENCE_S = 15


def install() -> None:
    patches.install(command_line.ConfigParser, awaited_message=ORDER)
    listeners: Any = events
    listeners.init_command_line_parser.add_listener(command_line.add_flags)
    listeners.init.add_listener(_on_init)


def _on_init(environment: Environment, **_: object) -> None:
    runner = environment.runner
    if not runner:
        return
    if not our_classes(environment):
        _refuse_our_flags(environment)
        if isinstance(runner, WorkerRunner):
            _take_orders(environment, runner)  # to tell a master of ours what is missing
        return
    with suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        wanted = _MOST_OPEN_FILES if most == resource.RLIM_INFINITY else most
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))
        # Linux pauses a process for 10 to 30 ms each time its table of files grows, so grow it now.
        os.close(fcntl.fcntl(sys.stderr, fcntl.F_DUPFD, min(wanted - 1, _EXPECTED_FILES)))
    patches.leave_users_to_us(runner)
    gevent.config.track_greenlet_tree = False
    if isinstance(runner, WorkerRunner):
        _become_worker(environment, runner)
        return
    if environment.parsed_options and not environment.parsed_options.print_stats:
        patches.hide_closing_tables()  # they count the warm-up and round the percentiles
    Master(environment)


def _refuse_our_flags(environment: Environment) -> None:
    """Plain Locust would pass over them, and exit 0 whatever the limits."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    options = environment.parsed_options
    if not (options and (ours := command_line.given_flags(options).keys() - {"host"})):
        return
    if isinstance(environment.runner, WorkerRunner):
        sys.exit(2)  # the master says why
    command_line.refuse(
        f"loadtest: --{min(ours)} would be ignored, because the locustfile has no class of "
        "loadtest's. Derive one from ServiceUser or LlmUser (from loadtest.swarm), and make its "
        "requests in visit(), with self.request() or self.chat()."
    )


def _take_orders(environment: Environment, runner: WorkerRunner) -> Worker:
    channel: Any = runner
    worker = Worker(environment, lambda report: channel.send_message(REPORT, pack(report)))
    patches.listen_from_the_start(
        runner, ORDER, lambda msg, **_: worker.order(unpack_order(msg.data))
    )
    return worker


def _become_worker(environment: Environment, runner: WorkerRunner) -> None:
    worker = _take_orders(environment, runner)
    environment.process_exit_code = 0  # the master's code is the run's
    options = environment.parsed_options
    forked = bool(options and options.processes)
    has_a_parent = forked or bool(options and options.loadtest_added)
    # Ctrl-C reaches a whole forked family, and the master decides when its workers have finished.
    obeys_master = forked and "--worker" not in sys.argv
    signal.signal(signal.SIGINT, (lambda *_: None) if obeys_master else signal.default_int_handler)
    gevent.spawn(_outlive_no_master, runner, worker, os.getppid() if has_a_parent else None)


def _outlive_no_master(runner: WorkerRunner, worker: Worker, parent: int | None) -> None:
    """Left to Locust, a killed master's workers would keep up the load for a minute."""
    heard, silent_s = None, 0.0
    while parent in (None, os.getppid()):
        gevent.sleep(0.5)
        silent_s = silent_s + 0.5 if patches.last_heard_from_master(runner) == heard else 0
        heard = patches.last_heard_from_master(runner)
        if silent_s > _MASTER_SILENCE_S and worker.busy:
            worker.order(Dismiss())
    os._exit(4)
