import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadtest.config.argv import read_flags
from loadtest.config.credentials import read_credentials
from loadtest.config.options import OPTIONS
from loadtest.config.settings import Settings, parse_settings
from loadtest.config.withholding import public_flags
from loadtest.engine.refusals import check_run
from loadtest.workload.patterns import STEADY
from servers.errors import SetupError


def test_every_flag_has_its_field():
    fields = {field.name for field in dataclasses.fields(Settings)} - {
        "flags",
        "notices",
        "host",
        "spawn_rate",
    }
    assert fields == {option.field for option in OPTIONS.values()}


def test_flags_are_read_as_people_type_them():
    settings = parse_settings(
        {
            "rate": "0.5, 2",
            "stage-time": "1h30m",
            "warmup-time": "500ms",
            "uplink": "2 Mbit/s",
            "currency": "inr",
            "slo": "TTFT_p99.9 <= 1.5 s, errors<0.5%",
        }
    )
    assert (settings.rate, settings.stage_time, settings.warmup_time) == ((0.5, 2), 5400, 0.5)
    assert (settings.uplink, settings.currency) == (2e6, "INR")
    assert [(x.metric, x.allowed, x.threshold_ms) for x in settings.slo] == [
        ("ttft", 0.001, 1500),
        ("errors", 0.005, None),
    ]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"tax": "0.18"}, "its % sign"),
        ({"headroom": "100%"}, "to 99%"),
        ({"price-per-hour": "1,200"}, "no symbol or comma"),
        ({"price-per-hour": "nan"}, "a number"),
        ({"slo": "ttft_p95<500"}, "its unit"),
        ({"slo": "errors<0%"}, "above 0"),
        ({"uplink": "2MB/s"}, "in bits"),
        ({"concurrency": "1,,4"}, "whole number"),
        ({"rate": "1", "concurrency": "1"}, "each set the load"),
        ({"host": "a", "launch": "vllm"}, "Give one"),
        ({"find-capacity": "true"}, "needs --slo"),
        ({"exchange-rate": "88"}, "needs --currency"),
        ({"slo": " "}, "--slo is empty"),
        ({"rate": "1000000"}, "at most 100,000"),
        ({"concurrency": "1000000"}, "to 100,000"),
        ({"slo": "ttft_p0.95<1s"}, "p95"),
        ({"slo": "e2e_p50<1s", "peak-rate": "1", "peak-visits": "1"}, "each set the demand"),
    ],
)
def test_a_doubtful_flag_is_refused_with_its_cure(flags, cause):
    with pytest.raises(SetupError, match=cause):
        check_run(parse_settings(flags), STEADY)


def test_repeated_flags_add_up_and_a_config_file_yields_to_them(tmp_path):
    (tmp_path / "a.toml").write_text('slo = "e2e_p50<9s"\ntax = "18%"\n')
    twice = ["--slo", "ttft_p95<1s", "--slo=errors<1%", "--server-args=-a 1", "--server-args=-b"]
    settings = parse_settings(read_flags([*twice, "--config", str(tmp_path / "a.toml")]))
    assert [limit.text for limit in settings.slo] == ["ttft_p95<1s", "errors<1%"]
    assert (settings.server_args, settings.tax) == (("-a", "1", "-b"), 0.18)


@pytest.mark.parametrize(
    ("flags", "notice"),
    [
        ({"input-tokens": "8,192"}, "8 and 192"),
        ({"rate": "1,500"}, "1 and 500"),
        ({"input-tokens": "128,512"}, ""),
    ],
)
def test_a_possible_slip_says_how_it_was_read(flags, notice):
    found = parse_settings(flags).notices
    assert [notice in text for text in found] == [True] * bool(notice)


@given(st.sampled_from(list(OPTIONS)), st.text("0123456789.,-:%<=esmhp_tf ٣²\n'{", max_size=12))
def test_any_text_is_read_or_refused_by_name(name, text):
    try:
        assert parse_settings({name: text}).flags == {name: text}
    except SetupError as error:
        assert str(error).startswith(f"--{name} takes")


def test_keys_in_flags_are_hidden_and_other_values_are_kept(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-SECRET-1")
    flags = {
        "server-args": "--api-key SECRET-2 --max-num-batched-tokens 131072 --tokenizer my/tok",
        "extra-body": '{"api_key": "SECRET-3", "max_tokens": 5}',
        "header": "X-Anything: SECRET-4",
    }
    credentials = read_credentials(parse_settings(flags))
    shown = str(public_flags(flags))
    assert "SECRET" not in shown and "131072" in shown and "my/tok" in shown
    assert credentials.redact("Bad key sk-SECRET-1") == "Bad key ***"
