import json

import pytest

from loadtest.cli import budget as verb


@pytest.fixture
def budget(tmp_path, capsys):
    def run(plan, form="--json", code=0):
        (tmp_path / "plan.toml").write_text(plan)
        assert verb.main([str(tmp_path / "plan.toml"), *form.split()]) == code
        out = capsys.readouterr().out
        return json.loads(out) if form == "--json" else out

    return run
