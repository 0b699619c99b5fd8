"""How right the answers were: for the headline, by class and group, and under load."""

from collections.abc import Iterator

from loadtest.config.measures import of_kind, own
from loadtest.figures.schema import Accuracy, Score, StageFigures, Summary
from loadtest.report.details import main_stage
from loadtest.report.stages import stage_name
from loadtest.report.table import Column, Fact, Section, Table, measured
from loadtest.report.text import MISSING, in_unit, number, percent
from loadtest.runs.answers import Detection


def headline(summary: Summary) -> Iterator[Fact]:
    stage = main_stage(summary)
    if found := summary.detection:
        detail = f"{number(found.map50)} at an overlap of 0.5, over {found.images:,} images"
        yield Fact("mAP", number(found.map), detail)
    if stage and (accuracy := stage.accuracy):
        detail = f"{accuracy.correct:,} of {accuracy.graded:,}; {_likely(accuracy, summary)}"
        detail += f"; {accuracy.left_out:,} could not be judged" if accuracy.left_out else ""
        if accuracy.lost_under_load:
            detail += f"; {number(accuracy.lost_under_load * 100)} points lower under load"
        yield Fact(summary.measure("accuracy").title, percent(accuracy.share), detail)
    if stage and (valid := stage.valid_answers):
        detail = f"{valid.correct:,} of {valid.graded:,} that asked for a schema or a tool"
        yield Fact("Valid answers", percent(valid.share), detail)
    for measure in own(of_kind(summary.measures, "quality")):
        if stage and (seen := stage.spread_of(measure)):
            yield Fact(
                measure.title, in_unit(seen.mean, measure.unit), f"the mean of {seen.count:,}"
            )


def section(summary: Summary) -> Section | None:
    stage, word = main_stage(summary), summary.measure("accuracy").title
    tables = [_detection(summary.detection)] if summary.detection else []
    if stage and stage.accuracy:
        tables += _by_group(word, stage.accuracy, summary)
    paragraphs = []
    if stages := [stage for stage in summary.counted_stages if stage.under_load]:
        if any(stage.under_load and stage.under_load.changed_answers for stage in stages):
            tables.insert(0, _under_load(stages, summary))
        else:
            paragraphs.append("No answer changed under load.")
    return Section("The answers", paragraphs, tables=tables) if tables or paragraphs else None


def _likely(score: Score, summary: Summary) -> str:
    return f"{_range(score)} at {percent(summary.terms.confidence)} confidence"


def _range(score: Score) -> str:
    return " to ".join(map(percent, score.interval))


def _count(value: int | None) -> str:
    return MISSING if value is None else f"{value:,}"


def _by_group(word: str, accuracy: Accuracy, summary: Summary) -> Iterator[Table]:
    for dimension, by_name in accuracy.by.items():
        # Worst first, since a long list is cut short on the screen.
        names = sorted(by_name, key=lambda name: by_name[name].share)
        scores = [by_name[name] for name in names]
        interval = f"{percent(summary.terms.confidence)} interval"
        columns = [
            Column(dimension.capitalize(), names, words=True),
            Column("Correct", [_count(score.correct) for score in scores]),
            Column("Graded", [_count(score.graded) for score in scores]),
            Column("Share", [percent(score.share) for score in scores]),
            Column(interval, [_range(score) for score in scores]),
            Column("positives", [_count(score.false_positives) for score in scores], "False"),
            Column("negatives", [_count(score.false_negatives) for score in scores], "False"),
        ]
        yield Table(f"{word} by {dimension}", measured(columns))


def _detection(found: Detection) -> Table:
    names = sorted(found.by_class, key=lambda name: _worst_first(found, name))
    classes = [found.by_class[name] for name in names]
    return Table(
        "Detection by class",
        [
            Column("Class", names, words=True),
            Column("Objects", [_count(each.objects) for each in classes]),
            Column("Average precision", [number(each.average_precision) for each in classes]),
            Column("positives", [_count(each.false_positives) for each in classes], "False"),
            Column("negatives", [_count(each.false_negatives) for each in classes], "False"),
        ],
        f"False positives and negatives count the boxes that score {found.min_score:g} or more.",
    )


def _worst_first(found: Detection, name: str) -> tuple[bool, float]:
    precision = found.by_class[name].average_precision
    return precision is None, precision or 0


def _under_load(stages: list[StageFigures], summary: Summary) -> Table:
    rows = [
        (
            stage_name(stage, summary),
            f"{found.changed_images:,} of {found.images:,}",
            f"{found.changed_answers:,} of {found.answers:,}",
        )
        for stage in stages
        if (found := stage.under_load)
    ]
    return Table.of_rows("Answers that changed under load", ("Stage", "Images", "Answers"), rows)
