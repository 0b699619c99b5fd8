"""`loadtest run SCENARIO FLAGS`: becomes a headless, quiet Locust."""

import argparse
import gc
import os
import runpy
import signal
import socket
import sys
import textwrap
from pathlib import Path

from loadtest.config.argv import add_run_flags
from loadtest.config.bundled import bundled_folder
from servers.errors import SetupError

_EXAMPLES = """\
Draw a server's latency curve, and find its knee:
  loadtest run chat --host http://127.0.0.1:8000 --sweep

Find the most it carries within your limits, and price a fleet:
  loadtest run chat --host http://127.0.0.1:8000 --find-capacity \\
    --slo 'ttft_p95<500ms,errors<1%' --peak-rate 20 --price-per-hour 2.50

Send your own prompts, at rates that you choose:
  loadtest run chat --host http://127.0.0.1:8000 --dataset prompts.jsonl --rate 2,4

Try it with no server, on the bundled simulator:
  loadtest run chat

"""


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
    gc.disable()  # until the imports are done: looking for garbage is a fifth of their time
    runpy.run_module("loadtest.swarm")  # it ends the process, with the run's exit code
    return 4


def _print_help(scenarios: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="loadtest run",
        usage="%(prog)s SCENARIO [FLAGS]",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        description=_EXAMPLES
        + textwrap.fill(f"SCENARIO is a locustfile, or one of: {', '.join(scenarios)}.", 78),
        epilog="Locust's own flags work too, such as -u, -t, --processes and --master.",
    )
    add_run_flags(parser)
    parser.print_help()
