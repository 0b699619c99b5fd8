"""Every use of a member that Locust does not document. pyproject.toml caps its version for this.

Before raising that cap, check each function here against the new release's source.
"""

import logging
import re
from collections.abc import Callable
from typing import Any

from gevent import Greenlet, GreenletExit
from locust import User, argument_parser, stats
from locust.env import Environment
from locust.runners import STATE_MISSING, MasterRunner, Runner, WorkerRunner

# Locust is asked for no users and no tasks, so its account of them would only mislead.
_MISLEADING = re.compile(
    r"Shape |Ramping to 0 |All users spawned|Sending spawn jobs of 0 |\w+ had no tasks left"
)
# Locust calls a worker missing after three heartbeats, which a busy one can exceed and come back
# from. It counts on below zero, one a second.
_MISSED_HEARTBEATS = -5
LocustsConfigParser = argument_parser.LocustConfigParser


def install(config_parser: type[Any]) -> None:
    argument_parser.LocustConfigParser = config_parser  # type: ignore[misc]
    stats.StatsCSVFileWriter = _CsvWriter  # type: ignore[misc]
    for logger in (logging.getLogger(), logging.getLogger("locust.runners")):
        logger.addFilter(lambda record: not _MISLEADING.match(str(record.msg)))


class _CsvWriter(stats.StatsCSVFileWriter):
    """With --processes, Locust's own can wake and write after it has closed its files."""

    def _write_data_rows(self, now: float, history: bool = True) -> None:
        if self.requests_csv_filehandle.closed:
            raise GreenletExit
        super()._write_data_rows(now, history)


def wrap_parser(
    parser: argument_parser.LocustArgumentParser,
    reword_error: Callable[[str], str],
    check_options: Callable[[Any], None],
) -> None:
    refuse, parse = parser.error, parser.parse_args

    def parse_and_check(*args: Any, **named: Any) -> Any:
        check_options(options := parse(*args, **named))
        return options

    vars(parser).update(error=lambda text: refuse(reword_error(text)), parse_args=parse_and_check)  # type: ignore[no-untyped-call]


def show_in_web_form(action: object, shown: bool) -> None:
    vars(action).update(include_in_web_ui=shown)


def hide_closing_tables() -> None:
    logging.getLogger("locust.stats_logger").disabled = True


def leave_users_to_us(runner: Runner) -> None:
    """Locust is asked for no users, and must not "correct" the count by stopping ours."""
    vars(runner).update(stop_users=lambda counts: None, spawn_users=lambda *_, **__: [])


def count_as_a_user(environment: Environment, greenlet: "Greenlet[..., None]", /) -> None:
    """Keeps Locust's user count true. The greenlet's first argument must be the user."""
    assert environment.runner
    environment.runner.user_greenlets.add(greenlet)


def keeps_a_pace(user: User) -> bool:
    """Whether its `wait_time` is constant_pacing or constant_throughput."""
    return "constant_pacing" in getattr(user.wait_time, "__qualname__", "")


def forget_last_tick(runner: Runner) -> None:
    """Locust keeps its shape's last tick if all workers were lost, and then skips the same one."""
    runner.shape_last_tick = None


def connected_workers(runner: MasterRunner) -> set[str]:
    return {
        node.id
        for node in runner.clients.values()
        if node.state != STATE_MISSING or node.heartbeat > _MISSED_HEARTBEATS
    }


def last_heard_from_master(runner: WorkerRunner) -> float | None:
    return runner.last_heartbeat_timestamp
