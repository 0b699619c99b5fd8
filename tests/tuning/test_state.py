"""Opening a stopped tune, with the keys that its folder does not keep."""

import json

import pytest

from loadtest.config.settings import parse_settings
from loadtest.runs.folder import write_json
from loadtest.tools.tuning import state
from servers.errors import SetupError
from tests.running import ROOT

KEYED = {"header": "X-Key: swordfish9"}


def test_a_key_must_be_given_again_as_it_was(tmp_path):
    flags = {"launch": "simulator", "model": "m", **KEYED}
    write_json(tmp_path / "tune.json", state.new_tune("chat", parse_settings(flags), [], None, []))
    request = state.unfinished_tune(tmp_path).request
    assert state.flags_with(request, KEYED, tmp_path) == flags
    for given, said in [
        ({}, "Give it again"),
        ({"header": "X-Key: another9"}, "--header is not as"),
        (KEYED | {"model": "other"}, "--model is not as"),
    ]:
        with pytest.raises(SetupError, match=said):
            state.flags_with(request, given, tmp_path)


@pytest.mark.parametrize(
    ("kept", "given"),
    [({"header": "X-Key: ***"}, KEYED), ({"host": "http://a"}, {"host": "http://me:key@a"})],
)
def test_a_tune_of_the_first_release_has_its_capacities_and_asks_for_its_key(tmp_path, kept, given):
    stored = json.loads((ROOT / "tests/data/tunes/format-1/tune.json").read_text())
    stored["request"] |= {"directory": str(tmp_path), "keys_hidden": True}
    stored["request"]["flags"] |= kept
    write_json(tmp_path / "tune.json", stored | {"complete": False})
    tune = state.unfinished_tune(tmp_path)
    assert tune.best.capacity == tune.trials[-1].capacity == 4
    assert state.flags_with(tune.request, given, tmp_path).items() >= given.items()
    with pytest.raises(SetupError, match="Give it again"):
        state.flags_with(tune.request, {}, tmp_path)
