import json

import pytest

from loadtest.cli import compare
from tests.report.folders import HOSTILE, SIGN_OFF, failing, make_run, memory, rates, search


@pytest.fixture(scope="session")
def signed_off(tmp_path_factory):
    """A search that passes at 25 requests/s, after a scout that failed."""
    path = tmp_path_factory.mktemp("runs") / "signed"
    flags = SIGN_OFF | {"find-capacity": "true"}
    return make_run(path, search(10, 60, 25), flags, readings=memory, simulated=True)


@pytest.fixture(scope="session")
def hostile(tmp_path_factory):
    def change(request, number):
        failing(HOSTILE, every=10)(request, number)
        request.labels = {"label": HOSTILE if number % 2 else "हिन्दी"}

    path = tmp_path_factory.mktemp("runs") / "hostile"
    return make_run(path, rates(10, 20, seconds=10), SIGN_OFF, change=change, model=HOSTILE)


@pytest.fixture
def run(tmp_path):
    return lambda name, *given, **how: make_run(tmp_path / name, *given, **how)


@pytest.fixture
def compared(capfd):
    def call(*arguments):
        code = compare.main([*map(str, arguments), "--format", "json"])
        return code, json.loads(capfd.readouterr().out)

    return call
