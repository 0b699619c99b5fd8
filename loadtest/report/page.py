"""report.html: one file with no script, and nothing to fetch."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from loadtest.figures.schema import Summary
from loadtest.report import bill, details, glossary, notices, plot, record, sign_off, stages
from loadtest.report.charts import load_charts
from loadtest.report.sections import sections
from loadtest.report.text import moment, percent, plain
from loadtest.report.time_charts import time_charts
from loadtest.runs.sample import Sample
from loadtest.verdict.summary import outcome


def render(template: str, **values: object) -> str:
    """A page from templates/. base.html needs `notices`, a list of (word, text)."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals["plot"] = plot
    templates.filters["for_print"] = record.for_print
    page = templates.get_template(template).render(values)
    return "\n".join(line if line.isprintable() else plain(line) for line in page.split("\n"))


def html_report(summary: Summary, samples: Sequence[Sample], commands: list[str]) -> str:
    result, reason = outcome(summary)
    return render(
        "report.html",
        summary=summary,
        subject=sign_off.subject(summary),
        started=moment(summary.started_at),
        notices=list(notices.notices(summary)),
        result=result,
        reason=reason,
        tiles=sign_off.headline(summary),
        heading=sign_off.title(summary),
        remarks=sign_off.remarks(summary),
        slo=glossary.slo_in_words(summary),
        terms=glossary.terms(summary),
        confidence=percent(summary.terms.confidence),
        sections=sections(summary),
        other_models=stages.other_models_table(summary),
        fleet_working=bill.fleet_working(summary),
        money_tables=list(bill.money_tables(summary)),
        limit_tables=list(details.limit_tables(summary)),
        load_charts=load_charts(summary),
        time_charts=time_charts(summary, samples),
        stage_tables=stages.stage_tables(summary),
        breakdowns=list(details.breakdowns(summary, every_stage=True)),
        reasons=details.reasons_table(summary),
        errors=stages.error_table(summary),
        warnings=notices.warnings(summary),
        tested=record.tested(summary),
        tested_with=record.tested_with(summary),
        commands=commands,
    )
