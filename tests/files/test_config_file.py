import pytest

from loadtest.config.config_file import read_config
from servers.errors import SetupError

TOML = """host = "http://localhost:8000/#v1"  # where
Stage_Time = "30s"
rate = [0.5, 2.0]
find-capacity = true
header = [
  "A: 1, 2",
  "B: 3",
]
"""
CONF = """; a comment
host = http://localhost:8000/#v1  # where
stage_time: '30s'
rate [0.5, 2]
--find-capacity  # on
header = ["A: 1, 2", "B: 3"]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", TOML),
        ("a.toml", f"[loadtest]\n{TOML}"),
        ("pyproject.toml", f'[project]\nname = "x"\n[tool.locust]\n{TOML}'),
        ("a.toml.txt", f"[tool.locust]\n{TOML}"),
        ("a.conf", CONF),
        ("a.conf", f"[master settings]\n{CONF}"),
    ],
)
def test_every_form_gives_the_flags_as_typed(save, name, text, encoding):
    assert read_config(save(text.replace("\n", "\r\n").encode(encoding), name)) == {
        "host": "http://localhost:8000/#v1",
        "stage-time": "30s",
        "rate": "0.5,2",
        "find-capacity": True,
        "header": "A: 1, 2\nB: 3",
    }


def test_conf_values_keep_backslashes_and_inner_signs(save):
    text = 'dataset = C:\\new\\t.csv\nslo = ttft_p95<=1s,errors<1%\nserver-args = --a "b c"\n'
    assert read_config(save(text, "a.conf")) == {
        "dataset": "C:\\new\\t.csv",
        "slo": "ttft_p95<=1s,errors<1%",
        "server-args": '--a "b c"',
    }


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.conf", "stage-time = 1\n\nSTAGE_TIME = 2", "line 3: .*already set on line 1"),
        ("a.toml", "stage-time = 1\nstage_time = 2", "line 2: .*already set on line 1"),
        ("a.toml", "rate = 1\n[loadtest]\nrate = 2", "line 3: .*already set on line 1"),
        ("a.toml", "rate = 1\nrate = 2\n", "line 2: .*twice"),
        ("a.toml", "rate = 1\n[lodtest]\nusers = 2", "line 2: 'lodtest' is a table"),
        ("a.toml", "[loadtest]\nslo = {ttft = 1}", "line 2: 'slo' must be text"),
        ("a.conf", "rate = 1\n= 2", "line 2: this is not a setting"),
        ("a.conf", 'host = "http://x', "line 1: .*quote is never closed"),
    ],
)
def test_a_mistake_names_its_line(save, name, text, cause):
    with pytest.raises(SetupError, match=cause):
        read_config(save(text, name))
