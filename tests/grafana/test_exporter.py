"""The exporter, told of made-up runs and read over HTTP."""

import bisect
import math
import socket
import threading
import urllib.error

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from loadtest.engine.observer import Pulse
from loadtest.live import exporter as exporter_module
from loadtest.live import run_state as live
from loadtest.live.histogram import BOUNDS_S, Histogram
from loadtest.live.series import READINGS
from loadtest.runs.records import Burst, Stage
from loadtest.runs.sample import Sample
from servers.adapter import COUNTERS, GAUGES
from servers.errors import SetupError
from tests.grafana.tools import debian, succeeds
from tests.grafana.watched import STAGE, Watched, reply

SLO = "ttft_p50<100ms,itl_p50<15ms,tpot_p50<15ms,e2e_p50<1s,errors<50%"


@pytest.fixture
def watched(monkeypatch):
    monkeypatch.setattr(exporter_module, "LINGER_S", 0)
    yield (watched := Watched())
    monkeypatch.setattr(exporter_module, "LINGER_S", 0)
    watched.exporter.close()


def pulse(elapsed_s, started=0, loop_lag_ms=1):
    fixed = {"in_flight": 2, "users": 2, "cpu_share": 0.25}
    return Pulse(elapsed_s=elapsed_s, started=started, loop_lag_ms=loop_lag_ms, **fixed)


def histogram_quantile(share, counts):
    """As Prometheus documents it: linear inside the bucket that holds the rank."""
    rank = share * counts[-1]
    at = bisect.bisect_left(counts, rank)
    low, below = (BOUNDS_S[at - 1], counts[at - 1]) if at else (0, 0)
    return low + (BOUNDS_S[at] - low) * (rank - below) / (counts[at] - below)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.lists(st.floats(-3, math.log10(300)).map(lambda e: 10**e), min_size=1, max_size=50),
    st.floats(0.001, 1),
)
@example([0.001], 0.001)
@example([300.0], 1)
def test_buckets_keep_any_quantile_within_a_tenth_from_1_ms_to_5_minutes(times_s, share):
    histogram = Histogram()
    histogram.add(np.array(times_s))
    truth = sorted(times_s)[math.ceil(share * len(times_s)) - 1]
    assert histogram_quantile(share, histogram.cumulative()) == pytest.approx(truth, rel=0.1)


def test_no_bucket_is_more_than_a_tenth_wide():
    assert 1 < min(ratios := np.divide(BOUNDS_S[1:], BOUNDS_S[:-1])) <= max(ratios) < 1.1
    assert BOUNDS_S[0] < 0.001 < 300 <= BOUNDS_S[-1]


def test_a_value_on_a_bound_is_inside_it_and_extremes_are_still_counted():
    histogram = Histogram()
    histogram.add(np.array([0, 1, 9999.0]))
    counts = histogram.cumulative()
    assert (counts[0], counts[BOUNDS_S.index(1)], counts[-2], counts[-1]) == (1, 2, 2, 3)


def test_counters_start_at_zero_and_what_is_unknown_is_absent(watched):
    watched.begin()
    for name in ("output_tokens_total", "ttft_seconds_count", "requests_started_total"):
        assert watched.value(name) == 0
    assert watched.value("requests_total", outcome="failed") == 0
    for name in ("images_total", "replica_cost_per_hour", "gpu_power_watts", "verdict", "stage"):
        assert watched.value(name) is None


@pytest.mark.parametrize(
    ("kind", "counted"), [("vision", "images_total"), ("embeddings", "input_tokens_total")]
)
def test_replies_that_do_not_stream_have_no_token_timings(watched, kind, counted):
    watched.begin(kind)
    names = {row.name.removeprefix("loadtest_") for row in watched.rows()}
    assert {name for name in names if name.endswith("_count")} == {
        "e2e_seconds_count",
        "task_e2e_seconds_count",
    }
    assert names & {"images_total", "input_tokens_total", "output_tokens_total"} == {counted}


def test_failed_and_cancelled_requests_add_to_no_latency_or_throughput(watched):
    watched.begin().requests_ended([reply(), reply("failed"), reply("cancelled")])
    assert [watched.value("requests_total", outcome=o) for o in ("ok", "failed")] == [1, 1]
    assert watched.value("output_tokens_total") == 4
    sums = [watched.value(f"{name}_seconds_sum") for name in ("ttft", "itl", "tpot", "e2e")]
    assert sums == pytest.approx([0.05, 0.03, 0.01, 0.08])


def test_misses_are_counted_as_the_report_counts_them(watched):
    requests = [
        *[reply(), reply(ttft_ms=100), reply(ttft_ms=101), reply(e2e_ms=2000)],
        *[reply(gaps_us=[15_000, 15_001, 90_000]), reply("failed", ttft_ms=None, gaps_us=[])],
        reply("cancelled", ttft_ms=None, gaps_us=[], e2e_ms=5000),
    ]
    watched.begin(slo=SLO).requests_ended(requests)
    for limit in watched.summary(requests).stages[0].slo.limits:
        shown = [watched.value(f"slo_{n}_total", limit=limit.limit) for n in ("samples", "misses")]
        assert shown == [limit.samples, limit.misses], limit.limit
    assert watched.value("slo_limit_seconds", metric="ttft") == 0.1


def test_a_mixed_scenario_is_counted_and_limited_task_by_task(watched):
    exporter = watched.begin("llm+route", slo="e2e_p95[task=llm]<1s")
    route = {"ttft_ms": None, "gaps_us": [], "input_tokens": None, "output_tokens": None}
    exporter.requests_ended([reply(valid=False), reply(task="route", e2e_ms=3000, **route)])
    assert [watched.value("task_e2e_seconds_sum", task=t) for t in ("llm", "route")] == [0.08, 3]
    assert [watched.value(f"slo_{n}_total", metric="e2e") for n in ("samples", "misses")] == [1, 0]
    assert [watched.value(f"{n}_answers_total") for n in ("checked", "valid")] == [1, 0]


def test_quick_answers_from_another_model_are_no_pass(watched):
    exporter = watched.begin(slo=SLO)
    requests = [reply(start_s=n / 2, other_model="small") for n in range(200)]
    exporter.requests_ended(requests)
    exporter.stage_ended(watched.summary(requests))
    assert watched.value("other_model_replies_total") == 200
    assert [watched.value(n) for n in ("verdict", "stage_result")] == [0, 0]
    assert watched.value("capacity_requests_per_second") is None


def test_a_failed_or_old_sample_is_a_gap(watched, monkeypatch):
    exporter = watched.begin()
    exporter.sampled(Sample(0, {"gpu_power_watts": 70, "a plug-in's own": 1}))
    assert watched.value("gpu_power_watts") == 70
    exporter.sampled(Sample(1, {"rss_bytes": 5}, ["The page is slow to answer"]))
    assert watched.value("gpu_power_watts") is None
    assert watched.value("server_resident_memory_bytes") == 5
    monkeypatch.setattr(live, "_FRESH_S", 0)
    assert watched.value("server_resident_memory_bytes") is None


def test_the_target_follows_a_spike_and_the_count_sent_spans_stages(watched):
    exporter = watched.begin()
    exporter.stage_began(Stage(rate=2, seconds=10, warmup_s=1, burst=Burst(3, 2, 50)))
    seen = []
    for elapsed_s in (0.5, 3.9, 4.1, 6.1, 11.5):
        exporter.pulsed(pulse(elapsed_s, started=7))
        (phase,) = (r.labels["phase"] for r in watched.rows() if r.name == "loadtest_stage_info")
        seen.append((phase, watched.value("target_arrivals_per_second")))
    assert seen == [("warmup", 2), ("window", 2), ("window", 50), ("window", 2), ("drain", None)]
    exporter.stage_began(STAGE)
    exporter.pulsed(pulse(0.1, started=3))
    assert (watched.value("requests_started_total"), watched.value("target_users")) == (10, 2)
    assert watched.value("target_arrivals_per_second") is None


def test_a_stall_between_two_scrapes_is_seen(watched):
    exporter = watched.begin()
    exporter.stage_began(STAGE)
    exporter.pulsed(pulse(1, loop_lag_ms=300))
    exporter.pulsed(pulse(2.5))
    assert watched.value("generator_lag_seconds") == 0.3
    exporter.pulsed(pulse(3.5))
    assert watched.value("generator_lag_seconds") == 0.001


def test_a_capacity_is_taken_back_when_the_run_breaks_off(watched):
    exporter = watched.begin(slo=SLO, price_per_hour="2", peak_users=str(2 * STAGE.concurrency))
    requests = [reply(start_s=n / 2) for n in range(200)]
    exporter.stage_ended(watched.summary(requests))
    assert [watched.value(n) for n in ("verdict", "capacity_users")] == [1, STAGE.concurrency]
    assert watched.value("fleet_cost_per_month") == 2 * 2 * 730
    watched.exporter.run_ended(watched.summary(requests, "The server was lost."), None)
    assert watched.value("verdict") == 0
    assert math.isnan(watched.value("capacity_users"))


def test_promtool_finds_no_fault_in_a_full_page_with_awkward_labels(watched):
    model = 'मॉडल "x"\\\n# HELP y'
    exporter = watched.begin(
        model=model, slo=f"{SLO},errors<50%", price_per_hour="2", peak_rate="3"
    )
    exporter.requests_ended(requests := [reply(start_s=n / 2, images=1) for n in range(200)])
    exporter.stage_ended(watched.summary(requests))
    exporter.stage_began(STAGE)
    exporter.pulsed(pulse(1))
    exporter.sampled(Sample(0, dict.fromkeys(READINGS, 1)))
    succeeds(debian("promtool"), "check", "metrics", input=watched.page(), encoding="utf-8")
    rows = watched.rows()
    assert {row.labels["model"] for row in rows} == {model}
    assert len({(row.name, *row.labels.items()) for row in rows}) == len(rows)


def test_every_reading_of_an_adapter_has_a_metric():
    assert {*GAUGES, *COUNTERS} <= set(READINGS)
    assert all(READINGS[key][0].endswith("_total") for key in COUNTERS)


def test_a_second_run_takes_over_the_port_and_one_that_cannot_start_changes_nothing(watched):
    exporter = watched.begin()
    exporter.requests_ended([reply()])
    watched.exporter.run_ended(watched.summary([reply()]), None)
    before = watched.page()
    watched.configure()
    watched.exporter.run_ended(None, "The server is down.")
    assert watched.page() == before
    watched.begin(name="second")
    assert {row.labels["run"] for row in watched.rows()} == {"second"}
    assert watched.value("output_tokens_total") == 0


def test_closing_waits_for_one_scrape_after_the_end(watched, monkeypatch):
    monkeypatch.setattr(exporter_module, "LINGER_S", 600)
    exporter = watched.begin()
    watched.page()
    exporter.requests_ended([reply()])
    watched.exporter.run_ended(watched.summary([reply()]), None)
    (closing := threading.Thread(target=watched.exporter.close, daemon=True)).start()
    closing.join(0.3)
    assert closing.is_alive()
    assert watched.value("output_tokens_total") == 4
    closing.join(60)
    assert not closing.is_alive()
    with pytest.raises(urllib.error.URLError):
        watched.page()


@pytest.mark.timeout(60)
def test_closing_does_not_wait_for_a_run_that_never_started(watched, monkeypatch):
    monkeypatch.setattr(exporter_module, "LINGER_S", 600)
    watched.configure()
    assert watched.page() == ""
    watched.exporter.run_ended(None, "The server is down.")
    watched.exporter.close()


def test_a_port_in_use_is_refused_with_its_cure(watched):
    with (
        socket.create_server(("127.0.0.1", watched.port)),
        pytest.raises(SetupError, match=r"in use\)\. Choose another --metrics-port"),
    ):
        watched.configure()
    watched.configure()  # as a second start from the web page would
    with pytest.raises(urllib.error.HTTPError, match="404"):
        watched.page("/other")


def test_an_empty_host_does_not_open_every_interface(watched):
    with pytest.raises(SetupError, match="--metrics-host is empty"):
        watched.configure(metrics_host=" ")
