"""Locust's web page, with our start form and a panel that shows the run."""

import functools
import logging
import os
import socket
import sys
import time
from pathlib import Path
from typing import Any

import gevent
import psutil
from flask import Response, jsonify, request, send_file, url_for
from locust import argument_parser
from locust.env import Environment
from locust.runners import STATE_STOPPING, WORKER_REPORT_INTERVAL, MasterRunner

from loadtest.analysis.summary import EXIT_SETUP
from loadtest.engine.observer import Observer
from loadtest.swarm.web import form
from loadtest.swarm.web.guard import guard
from loadtest.swarm.web.panel import Panel, render


def attach(environment: Environment) -> Observer:
    ui: Any = environment.web_ui
    options: Any = environment.parsed_options
    _check_port(ui.host, ui.port)
    if ui.userclass_picker_is_active:  # it would replace our shape, and workers never hear of it
        ui.userclass_picker_is_active = False
        logging.getLogger(__name__).warning("--class-picker is off: name classes after the flags.")
    ui.app.wsgi_app = guard(ui.app.wsgi_app, ui.host, options.web_host_display_name)
    panel = Panel()
    _add_routes(ui, options.web_base_path.rstrip("/"), panel)
    _adapt_locusts_routes(environment, ui, panel)
    if isinstance(environment.runner, MasterRunner):
        _wait_for_last_statistics(environment, environment.runner)
    return panel


def _add_routes(ui: Any, base: str, panel: Panel) -> None:
    def live() -> Response:
        html = panel.html(lambda number: url_for("loadtest_report", number=number))
        return jsonify(runs=len(panel.runs), html=html)

    def report(number: int) -> Response:
        path: Path | None = panel.runs[number - 1].report if 0 < number <= len(panel.runs) else None
        return send_file(path, max_age=0) if path else Response("There is no such report.", 404)

    protected = ui.auth_required_if_enabled
    ui.app.add_url_rule(f"{base}/loadtest/live", "loadtest_live", protected(live))
    ui.app.add_url_rule(
        f"{base}/loadtest/report/<int:number>", "loadtest_report", protected(report)
    )


def _adapt_locusts_routes(environment: Environment, ui: Any, panel: Panel) -> None:
    runner: Any = environment.runner
    views = ui.app.view_functions
    locusts_arguments, locusts_start = ui.update_template_args, views["locust.swarm"]
    # Locust parses its whole command line for each page, which would stall a stage's streams.
    parsed_once = argument_parser.ui_extra_args_dict = functools.cache(
        argument_parser.ui_extra_args_dict
    )
    offered = parsed_once()
    ui.app.jinja_env.policies["json.dumps_kwargs"] = {"sort_keys": False}  # the form's order
    ui.app.jinja_env.get_template("index.html")

    def update_template_args() -> None:
        locusts_arguments()
        ui.template_args |= form.template_args(environment, offered)

    def unsettled() -> bool:
        """After a run, workers leave and rejoin, which would stop a run started meanwhile."""
        return bool(runner.shape_greenlet) or runner.state == STATE_STOPPING

    def start() -> Any:
        deadline = time.monotonic() + 10
        while not panel.busy and unsettled() and time.monotonic() < deadline:
            gevent.sleep(0.2)
        if panel.busy or unsettled():
            return jsonify(success=False, message="A run is in progress. Stop it first.")
        request.form = form.accepted(request.form, offered)
        answer = locusts_start()
        gevent.sleep(0.05)  # the run takes its flags, and the state leaves "ready"
        # A cached "stopped" would make the page give up asking for statistics.
        views["locust.request_stats"].clear_cache()
        return jsonify(answer.get_json() | {"host": environment.host})

    def amend(response: Response) -> Response:
        if response.status_code != 200:
            return response
        if request.endpoint == "locust.index":
            ours = render("extras.html", live=url_for("loadtest_live"), runs=len(panel.runs))
            response.set_data(response.get_data(as_text=True).replace("</body>", f"{ours}</body>"))
        elif request.endpoint == "locust.request_stats" and response.is_json:
            # Locust's count is seconds old from workers, and includes visits not yet arrived.
            response.set_data(jsonify(response.get_json() | {"user_count": panel.users}).data)
        return response

    ui.update_template_args = update_template_args
    views["locust.swarm"] = ui.auth_required_if_enabled(start)
    ui.app.after_request(amend)


def _wait_for_last_statistics(environment: Environment, runner: MasterRunner) -> None:
    """The page stops asking once the state is "stopped", and workers report only now and then."""
    silent: set[str] = set()

    def wait(**_: object) -> None:
        silent.update(worker.id for worker in runner.clients.running)
        deadline = time.monotonic() + WORKER_REPORT_INTERVAL + 1
        while silent and time.monotonic() < deadline:
            gevent.sleep(0.05)
        silent.clear()

    events: Any = environment.events
    events.worker_report.add_listener(lambda client_id, **_: silent.discard(client_id))
    events.test_stopping.add_listener(wait)
    events.quitting.add_listener(lambda **_: events.test_stopping.remove_listener(wait))


def _check_port(host: str, port: int) -> None:
    """Left to Locust, a port in use is a traceback, with the exit code of a run."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        print(
            f"loadtest: The web page cannot use {host}:{port}: {error.strerror}. Choose another "
            "--web-port, or add --headless.",
            file=sys.stderr,
            flush=True,
        )
        # An ordinary exit would wait for ever on forked workers that have not connected yet.
        for worker in psutil.Process().children():
            worker.kill()
        os._exit(EXIT_SETUP)
