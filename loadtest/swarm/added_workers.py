"""Locust workers that a single process starts for itself, when one core is not enough.

Locust settles at its start whether it is a master. So these workers join a second runner, a master
on loopback that lives beside the process's own, and the process stays a worker too.
"""

import subprocess
import sys
import time
from typing import Any

import gevent
from locust.env import Environment

from loadtest.config.settings import Flags
from loadtest.swarm import patches
from loadtest.swarm.own_keys import environment_with

_LONGEST_START_S = 30.0  # a locustfile may import a great deal
_LONGEST_END_S = 3.0
_POLL_S = 0.02


class AddedWorkers:
    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        beside = Environment()
        beside.stats = environment.stats  # so that Locust's own statistics count every worker
        self.runner: Any = beside.create_master_runner("127.0.0.1", 0)
        self._processes: list[subprocess.Popen[bytes]] = []

    def grow(self, count: int, withheld: Flags) -> None:
        """Returns once that many have joined, or those that can."""
        options, known = self._environment.parsed_options, patches.connected_workers(self.runner)
        assert options
        command = [sys.executable, "-P", "-m", "loadtest.swarm", "--worker", "--loadtest-added"]
        command += ["-f", ",".join(self._environment.parsed_locustfiles or ()), "-L", "ERROR"]
        command += ["--master-host", "127.0.0.1", "--master-port", str(patches.port(self.runner))]
        for _ in range(count - len(self._processes)):
            # In a session of its own, so that Ctrl-C reaches the master alone.
            started = subprocess.Popen(
                [*command, *options.user_classes],
                stdin=subprocess.DEVNULL,
                start_new_session=True,
                env=environment_with(withheld),
            )
            self._processes.append(started)
        give_up = time.monotonic() + _LONGEST_START_S
        while time.monotonic() < give_up:
            alive = sum(process.poll() is None for process in self._processes)
            if len(patches.connected_workers(self.runner)) >= alive:
                break
            gevent.sleep(_POLL_S)
        for name in patches.connected_workers(self.runner) - known:
            patches.start_test_on(self.runner, name, self._environment)

    def end(self) -> None:
        self.runner.quit()
        give_up = time.monotonic() + _LONGEST_END_S
        for process in self._processes:
            while process.poll() is None and time.monotonic() < give_up:
                gevent.sleep(_POLL_S)
            process.kill()
            process.wait()
