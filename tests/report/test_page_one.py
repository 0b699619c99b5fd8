"""What the person who signs reads first. It must not contradict itself, or the rest."""

import csv
import re

import pytest

from loadtest.report import charts, sign_off
from loadtest.report.time_charts import time_charts
from loadtest.runs.answers import Answer, ClassDetection, Detection, write_answers
from loadtest.runs.records import Burst
from loadtest.verdict.summary import summarise
from tests.report.folders import SIGN_OFF, failing, grading, rates, reported, slowed, users


def tiles(path, changes=None):
    return {fact.name: fact for fact in sign_off.headline(summarise(path, changes))}


def text_of(path, changes=None):
    reported(path, changes)
    return (path / "report.md").read_text("utf-8").replace("\\", "")


def page_one(path, changes=None):
    return text_of(path, changes).partition("## What the terms mean")[0]


def test_an_overload_is_told_to_lower_the_rate_and_not_to_wait_longer(run):
    text = page_one(run("a", rates(60), SIGN_OFF))
    step = text.partition("**Next step:**")[2].partition("\n")[0]
    assert re.search("lower|lighter", step)
    assert "--stage-time" not in step


def test_a_limit_that_failures_broke_says_so_beside_its_healthy_percentile(run):
    text = text_of(run("a", rates(10), SIGN_OFF, change=failing(every=5)))
    assert re.search(r"ttft_p95<500ms \| fail \| [\d.]+ ms without the (19|20)[.\d]*% that", text)


def test_visits_and_requests_never_share_a_bare_per_second(run):
    def turns(request, number):
        request.step, request.labels = number % 2, {"turn": str(number % 2 + 1)}

    path = run("a", rates(20, 60), SIGN_OFF, change=turns)
    assert not re.search(r"\d/s", text_of(path))
    assert re.fullmatch(
        r"[\d.]+ visits/s; .* fails at [\d.]+ requests/s", tiles(path)["Capacity"].detail
    )


def test_the_headline_cost_says_whose_it_is(signed_off):
    cost = tiles(signed_off, {"replicas": "10"})["Monthly cost"]
    assert cost.value == "₹3,79,016"
    assert cost.detail == "for the 2 needed, with 18% tax; ₹18,95,080 for the 10 planned"


def test_mean_tokens_and_the_one_cost_are_those_of_the_signed_stage(run):
    def longer(request, _):
        request.input_tokens += 50 * request.stage

    text = text_of(run("a", rates(10, 25), SIGN_OFF, change=longer))
    assert "Mean tokens: 150 in, 5 out (stage 2)" in text
    at_capacity = re.search(r"At capacity, [^|]*\| (₹\S+)", text)[1]
    assert at_capacity == re.search(r"2: 25/s \| – \| (₹\S+)", text)[1]


def test_failures_without_an_slo_lead_the_page_and_those_of_the_warm_up_show(run):
    path = run("a", rates(10), change=failing(every=5))
    assert 19 < float(tiles(path)["Failed"].value.rstrip("%")) < 21
    assert "**Beware:** Stage 1: 20% of the requests failed" in page_one(path)
    assert "Failed in warm-up" in text_of(path)


def test_drift_without_an_slo_reaches_page_one(run):
    def creep(request, _):
        slowed(request.start_s * 5, lambda *_: True)(request, 0)

    assert "drifted up" in page_one(run("a", rates(10, seconds=120), pattern="soak", change=creep))


def test_no_line_is_drawn_through_an_outage_and_recovery_is_not_instant(run):
    def down(request, number):
        if 20 < request.start_s < 28:
            failing()(request, 0)

    path = run("a", rates(10, seconds=40, burst=Burst(5, 2, 15)), pattern="spike", change=down)
    chart = time_charts(summarise(path), [])[0]
    before, after = chart.series[0].stretches
    ((start_s, end_s, label),) = chart.bands
    assert (start_s, end_s, label) == (pytest.approx(18, abs=1), pytest.approx(26, abs=1), "outage")
    assert before[-1].x < 20 < 25 < after[0].x
    assert float(tiles(path)["Time to recover"].value.removesuffix(" s")) >= 7


def test_tested_replicas_are_named_beside_the_capacity(signed_off):
    capacity = tiles(signed_off, {"tested-replicas": "2"})["Capacity"]
    assert capacity.value == "12.5 requests/s"
    assert "one of the 2 replicas tested" in capacity.detail


def test_valid_answers_and_other_models_are_shown(run):
    def change(request, number):
        request.valid, request.other_model = number % 4 > 0, None if number % 2 else "fallback"

    path = run("a", users(4), change=change)
    assert 74 < float(tiles(path)["Valid answers"].value.rstrip("%")) < 76
    assert re.search(r"\| fallback \| \d+ \|", text_of(path))


def test_a_context_sweep_is_charted_against_length_with_a_line_for_each_load(run):
    def sized(request, _):
        request.input_tokens = (128, 1024)[request.stage // 2]

    plan = users(1, 4, input_length="128") + users(1, 4, input_length="1024")
    chart = charts.load_charts(summarise(run("a", plan, change=sized)))[0]
    assert "against prompt length" in chart.title
    lines = {series.name: [point.x for point in series.points] for series in chart.series}
    assert lines == {"1 user": [128, 1024], "4 users": [128, 1024]}


def test_a_vision_page_leads_with_images_and_accuracy_and_records_the_server(run):
    def four_images(request, number):
        grading()(request, number)
        request.images = 4

    server = {"settings": {"resolution": "224 × 224"}, "cold_start_s": 3, "cold_start_cached": True}
    flags = {"slo": "e2e_p95<1s"}
    path = run("a", rates(20), flags, kind="vision", change=four_images, **server)
    answers = [
        Answer(f"{n}.jpg", groups={"class": "cat" if n < 5 else "dog"}, correct=n != 9)
        for n in range(10)
    ]
    answers[9].mistaken_for = "cat"
    write_answers(path, answers, None)
    capacity, accuracy, *_ = tiles(path).values()
    assert float(capacity.value.removesuffix(" images/s")) == pytest.approx(80, rel=0.07)
    assert (accuracy.value, accuracy.detail) == ("90%", "9 of 10; 55.5% to 99.7% at 95% confidence")
    text = text_of(path)
    assert re.search(r"dog \| 4 \| 5 \| 80% [^\n]*\| 0 \| 1 \|\n\| cat [^\n]*\| 1 \| 0 \|", text)
    assert "Resolution: 224 × 224" in text
    assert "Cold start: 3.00 s (its caches were already full" in text
    assert not re.search("TTFT|[Tt]oken|prompt", text)


def test_a_detector_leads_with_its_map(run):
    path = run("a", users(2), kind="vision")
    cats = ClassDetection(objects=7, average_precision=0.5, false_positives=2, false_negatives=3)
    found = Detection(images=4, map=0.5, map50=0.75, min_score=0.25, by_class={"cat": cats})
    write_answers(path, [Answer("0.jpg", boxes=[])], found)
    assert list(tiles(path))[:2] == ["Images/s", "mAP"]
    assert "| cat | 7 | 0.500 | 2 | 3 |" in text_of(path)


def test_a_prediction_says_so_in_every_file_and_cannot_be_signed(run):
    path = run("a", rates(25), SIGN_OFF, about={"predicted": True})
    assert "**PASS (predicted).**" in text_of(path)
    page = (path / "report.html").read_text("utf-8")
    assert "Predicted pass" in page
    assert 'id="signatures"' not in page
    assert "loadtest (predicted)" in (path / "junit.xml").read_text("utf-8")
    with (path / "stages.csv").open(encoding="utf-8", newline="") as file:
        assert next(csv.DictReader(file))["predicted"] == "true"


def test_every_sign_off_states_the_autoscalers_target(signed_off):
    assert "requests in flight a replica" in page_one(signed_off)
