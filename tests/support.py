"""Small helpers shared by the tests."""

import os
import socket

import pytest


def need(thing, reason):
    """Skip without an outside program on a user's machine; in CI its absence is a failure."""
    if not thing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return thing


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
