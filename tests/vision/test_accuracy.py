"""Accuracy and comparison, from answers whose truth is known."""

import numpy as np
import pytest

from loadtest.figures.accuracy import Grades, read_scored, share_interval
from loadtest.runs.answers import ANSWERS, Answer, Box, write_answers
from loadtest.runs.records import Grade
from loadtest.tools.comparison.images import compare_images


def classified(pairs, prefix=""):
    """Answers from (label, predicted) pairs."""
    return [
        Answer(
            f"{number}.png",
            digest=f"{prefix}{number}",
            groups={"class": label, "light": "day" if number % 2 else "night"},
            predicted=predicted,
            correct=label == predicted,
            mistaken_for=None if label == predicted else predicted,
        )
        for number, (label, predicted) in enumerate(pairs)
    ]


@pytest.fixture
def folder(tmp_path_factory):
    def with_answers(answers):
        write_answers(path := tmp_path_factory.mktemp("run"), answers, None)
        return path

    return with_answers


@pytest.mark.parametrize(
    ("hits", "count", "expected"),
    [(3, 7, (0.0990, 0.8159)), (0, 10, (0, 0.3085)), (10, 10, (0.6915, 1))],
)
def test_intervals_are_clopper_and_pearsons(hits, count, expected):
    assert share_interval(hits, count, 0.95) == pytest.approx(expected, abs=1e-4)


def test_a_stage_reports_the_whole_set_whatever_it_sent(folder):
    pairs = [("cat", "cat")] * 3 + [("cat", "dog")] + [("dog", "cat")] * 2 + [("dog", "dog")] * 4
    grades = Grades()
    grades.add([Grade(True, "0.png", "cat")] * 50)
    accuracy, under_load = grades.figures(read_scored(folder(classified(pairs)), 0.95), 0.95)
    assert (accuracy.correct, accuracy.graded) == (7, 10)
    cat = accuracy.by["class"]["cat"]
    assert (cat.graded, cat.false_positives, cat.false_negatives) == (4, 2, 1)
    assert accuracy.by["light"]["day"].graded == 5
    assert (under_load.images, under_load.answers, under_load.changed_answers) == (1, 50, 0)


def test_answers_that_go_wrong_under_load_count_against_a_floor_in_proportion(folder):
    scored = read_scored(folder(classified([("cat", "cat")] * 1000)), 0.95)
    grades = Grades()
    grades.add([Grade(True, "0.png", "cat"), Grade(False, "1.png", "dog")])
    accuracy, under_load = grades.figures(scored, 0.95)
    assert (accuracy.share, accuracy.lost_under_load, under_load.changed_images) == (1, 0.5, 1)


def test_without_a_pass_an_image_still_counts_once_and_a_prompt_each_time():
    images, prompts = Grades(), Grades()
    images.add([Grade(True, "a", "cat")] * 9 + [Grade(False, "b", "cat")])
    prompts.add([Grade(True)] * 9 + [Grade(False)])
    assert images.figures(None, 0.95)[0].share == 0.5
    assert prompts.figures(None, 0.95)[0].share == 0.9


@pytest.mark.parametrize(
    ("pairs", "remarked"),
    [
        ([("ok", "ok")] * 90 + [("bad", "ok")] * 10, True),
        ([("a", "b"), ("b", "c"), ("c", "d")], True),
        ([("a", "a")] * 11 + [("a", "b"), ("b", "a")] * 9 + [("b", "b")] * 11, True),
        ([("a", "a"), ("b", "b")] * 17 + [("a", "b"), ("b", "a")] * 3, False),
        ([("a", "a")] * 30 + [("a", "b")] * 5, False),
        ([("a", "a"), ("b", "b")], False),
    ],
)
def test_accuracy_at_chance_is_remarked_on(folder, pairs, remarked):
    remarks = read_scored(folder(classified(pairs)), 0.95).remarks
    assert any("no better than chance" in remark for remark in remarks) == remarked


def test_a_damaged_answer_is_left_out_and_said(folder):
    path = folder(classified([("a", "a"), ("b", "b")]))
    with (path / ANSWERS).open("a") as file:
        file.write('{"item": 3\n')
    scored = read_scored(path, 0.95)
    assert scored.accuracy.left_out == 1 and "1 damaged" in scored.remarks[0]


def test_runs_are_tested_image_by_image(folder):
    right, wrong = ("a", "a"), ("a", "b")
    baseline = folder(classified([right] * 60 + [wrong] * 40))
    # Eight points of 100 images is within two shares' noise, but eight losses to none is not.
    found = compare_images(baseline, folder(classified([right] * 52 + [wrong] * 48)))
    assert (found.worse, found.better, found.shown_worse, found.agreement) == (8, 0, True, 0.92)
    assert found.change_interval[0] < -0.08 < found.change_interval[1]
    # Only the images in common count, though this run's own accuracy is far higher.
    found = compare_images(baseline, folder(classified([right] * 60)))
    assert (found.baseline_share, found.share, found.shown_better) == (1, 1, False)
    assert compare_images(baseline, folder(classified([right] * 100, "other"))) is None


def test_embeddings_agree_by_their_cosine(folder):
    def embedded(*rows):
        vectors = [np.array(row, "<f4").tobytes() for row in rows]
        return folder([Answer(str(n), str(n), embedding=v) for n, v in enumerate(vectors)])

    found = compare_images(embedded([1, 0], [0, 2]), embedded([3, 0], [3, 4]))
    assert (found.agreement_of, found.agreement, found.lowest_cosine) == ("cosine", 0.9, 0.8)
    assert compare_images(embedded([1, 0]), embedded([1, 0, 0])).agreement is None


def test_detectors_agree_by_their_matched_boxes(folder):
    cat, dog = Box("cat", 0.9, (0, 0, 10, 10)), Box("dog", 0.9, (0, 0, 10, 10))
    near = Box("cat", 0.8, (1, 0, 10, 10))
    baseline = folder([Answer("a", "a", boxes=[cat, cat], box_errors=1)])
    found = compare_images(baseline, folder([Answer("a", "a", boxes=[near, dog], box_errors=2)]))
    assert (found.agreement_of, found.agreement, found.worse) == ("boxes", 0.5, 1)
