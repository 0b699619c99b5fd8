"""No cache stands in: each run and lap is new to the server, and real reuse survives."""

import base64
import io
import time

import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st

from loadtest.workload.new_pixels import Picture
from loadtest.workload.renewal import Shared, SharedStart, opening, with_opening
from loadtest.workload.rows import image_urls
from servers.vision.precision import PHOTOS
from tests.rules.helpers import load, write_rows, write_scenario
from tests.running import run

QUESTIONS = [{"prompt": f"Where is parcel {n}?", "max_tokens": 2} for n in range(5)]


def turns(*texts):
    roles = ["system"] * (len(texts) - 1) + ["user"]
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]


def shared_by(rows):
    start = SharedStart()
    for row in rows:
        start.add(row, None)
    return start.shared


@pytest.mark.parametrize(
    ("rows", "first"),
    [
        ([turns("Be brief.", "A"), turns("Be brief.", "B")], turns("Be brief.", "[] A")),
        ([turns("Page one.", "A"), turns("Page two.", "A")], turns("[] Page one.", "A")),
        ([turns("Rules.\nItem 1"), turns("Rules.\nItem 2")], turns("Rules.\n[] Item 1")),
        ([turns("Be brief.", "A"), turns("B")], turns("[] Be brief.", "A")),
    ],
)
def test_the_opening_follows_what_all_rows_share(rows, first):
    assert with_opening(rows[0], "[] ", shared_by(rows)) == first


@given(st.lists(st.lists(st.text("ab\n", max_size=3), min_size=1, max_size=3), min_size=1))
def test_an_opening_adds_itself_and_nothing_else_after_the_same_start(texts):
    rows, words = [turns(*each) for each in texts], opening(1, 0)
    opened = [str(with_opening(row, words, shared_by(rows))) for row in rows]
    assert [text.replace(words, "", 1) for text in opened] == list(map(str, rows))
    assert len({text.partition(words)[0].replace("system", "user") for text in opened}) == 1


def test_a_history_keeps_the_opening_that_it_has():
    once = with_opening(turns("Hello."), opening(1, 0), Shared())
    assert with_opening(once, opening(1, 1), Shared()) == once


@pytest.mark.parametrize(
    ("parent", "visit", "flags"),
    [
        ("LlmUser", "self.chat(self.prompt())", "--dataset rows.jsonl"),
        ("LlmUser", "self.chat(self.prompt())", "--dataset padded.txt --output-tokens 2"),
        ("LlmUser", "self.chat(self.prompt())", "--seed 1 --output-tokens 2"),
        ("LlmUser", "self.chat('Always the same.')", "--output-tokens 2"),
        (
            "ServiceUser",
            "self.request('POST', '/', json={'messages': self.prompt().messages, **ASK})",
            "--dataset rows.jsonl",
        ),
    ],
    ids=["dataset", "copied rows", "seed", "own text", "route"],
)
def test_the_server_never_sees_a_prompt_twice_in_two_runs(scripted, tmp_path, parent, visit, flags):
    write_rows(tmp_path, QUESTIONS)
    (tmp_path / "padded.txt").write_text("Why is it so?\nAnd how?\n" * 500)
    scenario = write_scenario(tmp_path, parent, visit, "ASK = {'model': 'm', 'max_tokens': 2}")
    server = scripted()
    for _ in range(2):
        assert load(tmp_path, scenario, server, f"-u 2 {flags}").code in (0, 4)
    prompts = [seen.prompt for seen in server.seen]
    assert len(set(prompts)) == len(prompts) > 40


def test_a_salt_lets_rows_go_as_written_and_the_system_prompt_stays_cached(simulator, tmp_path):
    system, own = " ".join(["rules"] * 300), " ".join(["words"] * 100)
    rows = [{"system": system, "prompt": f"{n} {own}", "max_tokens": 2} for n in range(5)]
    flags, server = f"-u 1 --save-text {write_rows(tmp_path, rows)}", simulator()
    for name in ("first", "second"):
        result = load(tmp_path, "chat", server, flags, out=name)
        assert result.stage["cache_hit_rate"] == pytest.approx(0.7, abs=0.04)
        requests = result.requests()
        assert {r["prompt"][-1]["content"] for r in requests[:5]} == {r["prompt"] for r in rows}
        assert max(r["cached_tokens"] for r in requests) < 320


def test_rows_that_must_stay_as_they_are_prove_nothing_when_repeated(scripted, tmp_path):
    (tmp_path / "ids.txt").write_text("SKU-1\nSKU-2\nSKU-3\n")
    visit = "self.request('POST', '/', json=self.prompt().messages[-1]['content'])"
    server = scripted(lambda it, seen: time.sleep(0.2) or it.whole({"price": 5}))
    flags = "--rate 10 --dataset ids.txt --slo e2e_p50<9s"
    result = load(tmp_path, write_scenario(tmp_path, "ServiceUser", visit), server, flags)
    assert {seen.json for seen in server.seen} == {"SKU-1", "SKU-2", "SKU-3"}
    assert result.code == 4 and "could not be made new" in str(result.summary["concerns"])


@pytest.mark.parametrize("caches", [False, True])
def test_a_scenarios_own_body_is_held_to_its_first_asking(scripted, tmp_path, caches):
    def answer(it, seen):
        time.sleep(0.01 if caches and len(it.server.seen) > 1 else 0.3)
        it.whole({"answer": "yes"})

    scenario = write_scenario(tmp_path, "ServiceUser", "self.request('POST', '/', json='Why?')")
    result = load(tmp_path, scenario, scripted(answer), "--rate 10")
    assert ("as if from a cache" in str(result.summary["concerns"])) == caches


@pytest.mark.parametrize(
    ("mode", "saved_as"),
    [
        ("RGB", {"format": "JPEG"}),
        ("RGB", {"format": "JPEG", "quality": 30, "progressive": True, "subsampling": 0}),
        ("L", {"format": "JPEG", "quality": 95}),
        ("RGBA", {"format": "PNG"}),
        ("P", {"format": "PNG"}),
    ],
)
@pytest.mark.parametrize("size", [(301, 203), (160, 8)])
def test_each_variant_of_a_picture_has_other_pixels_and_looks_the_same(mode, saved_as, size):
    def pixels(data):
        return np.asarray(PIL.Image.open(io.BytesIO(data)).convert("RGB"), float)

    PIL.Image.open(PHOTOS / "cat.jpg").resize(size).convert(mode).save(
        file := io.BytesIO(), **saved_as
    )
    picture, rng = (
        Picture(file.getvalue(), f"image/{saved_as['format'].lower()}"),
        np.random.default_rng(0),
    )
    variants = [
        picture.file(rng),
        *(base64.b64decode(picture.url(rng).split(",")[1]) for _ in range(30)),
    ]
    assert len({pixels(variant).tobytes() for variant in variants}) == len(variants)
    error = np.abs(pixels(variants[-1]) - pixels(file.getvalue()))
    assert error.mean() < (1 if size[1] > 8 else 5)


def test_no_picture_of_a_row_or_a_folder_is_sent_twice(scripted, tmp_path):
    rows = [{"prompt": "What is it?", "image": str(PHOTOS / "cat.jpg"), "max_tokens": 2}]
    server = scripted()
    load(tmp_path, "chat", server, f"-u 2 {write_rows(tmp_path, rows)}")
    load(tmp_path, "vision_chat", server, "-u 2 --output-tokens 2")
    urls = [
        seen.prompt[-1]["image_url"]["url"] for seen in server.seen if isinstance(seen.prompt, list)
    ]
    assert len(set(urls)) == len(urls) > 40


@pytest.mark.slow
def test_int8_is_scored_on_other_images_than_it_was_calibrated_on(tmp_path):
    (folder := tmp_path / "photos" / "tabby").mkdir(parents=True)
    for n in range(8):
        PIL.Image.open(PHOTOS / "cat.jpg").rotate(n).save(folder / f"{n}.jpg")
    command = "loadtest run vision --precision int8 --dataset photos -u 1 --stage-time 2s"
    summary = run(command, tmp_path).summary
    assert summary["server"]["settings"]["calibration set"].startswith("2 images")
    assert summary["stages"][-1]["accuracy"]["graded"] == 6


def test_a_history_keeps_its_picture_and_no_other_visit_has_it(scripted, tmp_path):
    visit = """
        history = []
        self.chat("What is this?", history=history, images=self.images())
        self.chat("Sure?", history=history)
    """
    server = scripted()
    scenario = write_scenario(tmp_path, "LlmUser", visit)
    load(tmp_path, scenario, server, f"-u 1 --output-tokens 2 --images {PHOTOS / 'cat.jpg'}")
    chats = [seen.json["messages"] for seen in server.seen if b"What is this?" in seen.data]
    firsts, seconds = ([next(image_urls(m)) for m in chats if len(m) == n] for n in (1, 3))
    assert len(set(firsts)) == len(firsts) > 5 and seconds == firsts[: len(seconds)]
    assert PIL.Image.open(io.BytesIO(base64.b64decode(firsts[-1].split(",")[1]))).getcolors(1 << 24)
