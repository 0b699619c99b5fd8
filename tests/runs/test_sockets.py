"""The readers' dispatch, in a process of its own because importing the swarm patches it."""

import json
import subprocess
import sys

import pytest

SCRIPT = """
import json, sys
from functools import partial
from loadtest.transport.sockets import Sockets
import gevent, socket

sys.platform = sys.argv[1]
sockets, pairs, heard = Sockets(), [socket.socketpair() for _ in range(4)], []
for ours, _ in pairs:
    sockets.add(ours.fileno(), partial(lambda end: heard.append(end.recv(9).decode()), ours))
sockets.remove(pairs[3][0].fileno())
for number in (2, 0, 3, 1):
    pairs[number][1].send(b"%d" % number)
gevent.sleep(0.05)
print(json.dumps(heard))
"""


def heard_on(platform):
    return json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT, platform]))


@pytest.mark.skipif(sys.platform != "linux", reason="needs epoll")
def test_the_longest_waiting_socket_is_read_first():
    assert heard_on("linux") == ["2", "0", "1"]


def test_without_epoll_every_socket_is_still_read():
    assert sorted(heard_on("darwin")) == ["0", "1", "2"]
