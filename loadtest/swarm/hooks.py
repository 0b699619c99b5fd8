"""Where loadtest joins Locust. Nothing is started at import, because --processes forks after it."""

import fcntl
import logging
import os
import re
import resource
import signal
import sys
from contextlib import suppress
from typing import Any

import gevent
from locust import argument_parser, events, stats
from locust.env import Environment
from locust.runners import WorkerRunner

from loadtest.swarm import command_line
from loadtest.swarm.locust_stats import CsvWriter
from loadtest.swarm.master import Master
from loadtest.swarm.messages import ORDER, REPORT, Dismiss, pack, unpack_order
from loadtest.swarm.users import BaseUser
from loadtest.swarm.worker import Worker

_MOST_OPEN_FILES, _EXPECTED_FILES = 1 << 20, 1 << 14
_MASTER_SILENCE_S = 15
# Locust is asked for no users and no tasks, so its account of them would only mislead.
_MISLEADING = re.compile(
    r"Shape |Ramping to 0 |All users spawned|Sending spawn jobs of 0 |\w+ had no tasks left"
)


def install() -> None:
    argument_parser.LocustConfigParser = command_line.ConfigParser  # type: ignore[misc]
    stats.StatsCSVFileWriter = CsvWriter  # type: ignore[misc]
    for logger in (logging.getLogger(), logging.getLogger("locust.runners")):
        logger.addFilter(lambda record: not _MISLEADING.match(str(record.msg)))
    listeners: Any = events
    listeners.init_command_line_parser.add_listener(command_line.add_flags)
    listeners.init.add_listener(_on_init)


def _on_init(environment: Environment, **_: object) -> None:
    runner = environment.runner
    if not runner or not any(issubclass(c, BaseUser) for c in environment.user_classes):
        return
    with suppress(ValueError, OSError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        wanted = _MOST_OPEN_FILES if most == resource.RLIM_INFINITY else most
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))
        # Linux pauses a process for 10 to 30 ms each time its table of files grows, so grow it now.
        os.close(fcntl.fcntl(sys.stderr, fcntl.F_DUPFD, min(wanted - 1, _EXPECTED_FILES)))
    # Locust is asked for no users, and must not "correct" the count by stopping ours.
    vars(runner).update(stop_users=lambda counts: None, spawn_users=lambda *_, **__: [])
    gevent.config.track_greenlet_tree = False
    if isinstance(runner, WorkerRunner):
        _become_worker(environment, runner)
        return
    if environment.parsed_options and not environment.parsed_options.print_stats:
        # Its closing tables count the warm-up and round the percentiles.
        logging.getLogger("locust.stats_logger").disabled = True
    Master(environment)


def _become_worker(environment: Environment, runner: WorkerRunner) -> None:
    channel: Any = runner
    worker = Worker(environment, lambda report: channel.send_message(REPORT, pack(report)))
    runner.register_message(ORDER, lambda msg, **_: worker.order(unpack_order(msg.data)))
    environment.process_exit_code = 0  # the master's code is the run's
    forked = bool(environment.parsed_options and environment.parsed_options.processes)
    if forked and "--worker" not in sys.argv:
        # Ctrl-C reaches the whole family; the master decides when its workers have finished.
        signal.signal(signal.SIGINT, lambda *_: None)
    gevent.spawn(_outlive_no_master, runner, worker, os.getppid() if forked else None)


def _outlive_no_master(runner: WorkerRunner, worker: Worker, parent: int | None) -> None:
    """Left to Locust, a killed master's workers would keep up the load for a minute."""
    heard, silent_s = None, 0.0
    while parent in (None, os.getppid()):
        gevent.sleep(0.5)
        silent_s = silent_s + 0.5 if runner.last_heartbeat_timestamp == heard else 0
        heard = runner.last_heartbeat_timestamp
        if silent_s > _MASTER_SILENCE_S and worker.busy:
            worker.order(Dismiss())
    os._exit(4)
