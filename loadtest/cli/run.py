"""`loadtest run SCENARIO FLAGS`: becomes a headless, quiet Locust."""

import argparse
import os
import runpy
import signal
import socket
import sys
from pathlib import Path

from loadtest.config.argv import add_run_flags
from loadtest.config.bundled import bundled_folder
from servers.errors import SetupError


def main(argv: list[str]) -> int:
    scenarios = {path.stem: path for path in sorted(bundled_folder("scenarios").glob("[a-z]*.py"))}
    if not argv or {"-h", "--help"} & set(argv):
        _print_help(list(scenarios))
        return 0 if argv else 2
    name, *flags = argv
    file = scenarios.get(name.replace("-", "_"), Path(name))
    if file.suffix != ".py" or not file.is_file():
        raise SetupError(
            f"There is no scenario '{name}'. Give the path of a locustfile, or one of: "
            f"{', '.join(scenarios)}."
        )
    command = ["loadtest run", "-f", str(file), "--headless", "--loglevel", "ERROR"]
    command.append("--loadtest-adds-workers")
    if any(flag.startswith("--processes") for flag in flags) and "--worker" not in flags:
        # Not Locust's fixed port, so that two runs can share a machine.
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = str(spare.getsockname()[1])
        if not any(flag.startswith("--master") for flag in flags):
            command += ["--master-bind-port", port, "--master-port", port]
    # Until the master takes over the signals, there is nothing to save and nothing to say.
    signal.signal(signal.SIGINT, lambda *_: os._exit(4))
    sys.argv = [*command, *flags]
    runpy.run_module("loadtest.swarm")  # it ends the process, with the run's exit code
    return 4


def _print_help(scenarios: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="loadtest run",
        usage="%(prog)s SCENARIO [FLAGS]",
        description=f"SCENARIO is a locustfile, or one of: {', '.join(scenarios)}.",
        epilog="Locust's own flags work too, such as --config, -u, -t, --processes and --master.",
    )
    add_run_flags(parser)
    parser.print_help()
