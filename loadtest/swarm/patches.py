"""Every use of a member that Locust does not document. pyproject.toml caps its version for this.

Before raising that cap, check each function here against the new release's source.
"""

import argparse
import functools
import logging
import re
import time
from collections.abc import Callable
from typing import Any

from gevent import GreenletExit
from locust import User, argument_parser, stats
from locust.env import Environment
from locust.runners import STATE_MISSING, STATE_STOPPING, MasterRunner, Runner, WorkerRunner

# Locust is asked for no users and no tasks, so its account of them would only mislead.
_MISLEADING = re.compile(
    r"Shape |Ramping to 0 |All users spawned|Sending spawn jobs of 0 |\w+ had no tasks left"
)
# Locust calls a worker missing after three heartbeats, which a busy one can exceed and come back
# from. It counts on below zero, one a second.
_MISSED_HEARTBEATS = -5
_early_messages: list[Any] = []
LocustsConfigParser = argument_parser.LocustConfigParser


def install(config_parser: type[Any], awaited_message: str) -> None:
    _keep_until_listened_for(awaited_message)
    argument_parser.LocustConfigParser = config_parser  # type: ignore[misc]
    stats.StatsCSVFileWriter = _CsvWriter  # type: ignore[misc]
    for logger in (logging.getLogger(), logging.getLogger("locust.runners")):
        logger.addFilter(lambda record: not _MISLEADING.match(str(record.msg)))


def _keep_until_listened_for(kind: str) -> None:
    """A worker calls itself ready before `init`, where listeners are added, and would drop it."""
    members: Any = WorkerRunner
    handle = members.handle_message

    def handle_or_keep(runner: WorkerRunner, message: Any) -> None:
        if message.type == kind and kind not in runner.custom_messages:
            _early_messages.append(message)
        else:
            handle(runner, message)

    members.handle_message = handle_or_keep


def listen_from_the_start(runner: WorkerRunner, kind: str, listener: Callable[..., None]) -> None:
    """For the awaited message, with any that came early."""
    runner.register_message(kind, listener)
    while _early_messages:
        runner.handle_message(_early_messages.pop(0))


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
    members: Any = parser
    refuse, parse = members.error, members.parse_args

    def parse_and_check(*args: Any, **named: Any) -> Any:
        check_options(options := parse(*args, **named))
        return options

    members.error, members.parse_args = lambda text: refuse(reword_error(text)), parse_and_check


def added_options(parser: argument_parser.LocustArgumentParser) -> list[argparse.Action]:
    """Those that are not Locust's own."""
    locusts = {*argument_parser.default_args_dict(), "help", "version"}
    return [a for a in parser._actions if a.option_strings and a.dest not in locusts]


def show_in_web_form(action: object, shown: bool) -> None:
    vars(action).update(include_in_web_ui=shown)


def hide_closing_tables() -> None:
    logging.getLogger("locust.stats_logger").disabled = True


def leave_users_to_us(runner: Runner) -> None:
    """Locust is asked for no users, and must not "correct" the count by stopping ours."""
    vars(runner).update(stop_users=lambda counts: None, spawn_users=lambda *_, **__: [])


def count_as_a_user(environment: Environment, greenlet: Any) -> None:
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


def port(runner: MasterRunner) -> int:
    return int(runner.server.port)


def start_test_on(runner: MasterRunner, worker: str, environment: Environment) -> None:
    """As Locust's own start does: the worker gets the locustfile's flags, and fires test_start."""
    job = {
        "timestamp": time.time(),
        "user_classes_count": {},
        "host": environment.host,
        "stop_timeout": environment.stop_timeout,
        "parsed_options": vars(environment.parsed_options or {}),
    }
    runner.send_message("spawn", job, worker)


def last_heard_from_master(runner: WorkerRunner) -> float | None:
    return runner.last_heartbeat_timestamp


def web_form_options() -> dict[str, Any]:
    """Locust parses its whole command line for each page, which would stall a stage's streams."""
    parsed_once = functools.cache(argument_parser.ui_extra_args_dict)
    argument_parser.ui_extra_args_dict = parsed_once
    return parsed_once()


def turn_off_class_picker(ui: Any) -> bool:
    """Whether it was on."""
    was_on, ui.userclass_picker_is_active = ui.userclass_picker_is_active, False
    return bool(was_on)


def amend_page_arguments(ui: Any, changes: Callable[[], dict[str, Any]]) -> None:
    locusts_own = ui.update_template_args

    def update() -> None:
        locusts_own()
        ui.template_args |= changes()

    ui.update_template_args = update


def wrap_start_route(ui: Any, wrapper: Callable[[Callable[[], Any]], Any]) -> None:
    locusts_own = ui.app.view_functions["locust.swarm"]
    ui.app.view_functions["locust.swarm"] = ui.auth_required_if_enabled(
        lambda: wrapper(locusts_own)
    )


def forget_cached_statistics(ui: Any) -> None:
    ui.app.view_functions["locust.request_stats"].clear_cache()


def is_settling(runner: Runner) -> bool:
    """After a run, workers leave and rejoin, which would stop a run started meanwhile."""
    return bool(runner.shape_greenlet) or runner.state == STATE_STOPPING


def running_workers(runner: MasterRunner) -> set[str]:
    return {node.id for node in runner.clients.running}
