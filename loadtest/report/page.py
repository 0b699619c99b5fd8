"""report.html: one file with no script, and nothing to fetch."""

from collections.abc import Sequence
from pathlib import Path

import jinja2

from loadtest.analysis.figures import Summary
from loadtest.report import charts, details, plot, record, sign_off, stages
from loadtest.report.text import plain
from loadtest.runs.sample import Sample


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
    page = templates.get_template(template).render(values)
    return "\n".join(line if line.isprintable() else plain(line) for line in page.split("\n"))


def html_report(summary: Summary, samples: Sequence[Sample], commands: list[str]) -> str:
    result, reason = sign_off.outcome(summary)
    return render(
        "report.html",
        summary=summary,
        subject=sign_off.subject(summary),
        started=record.started(summary),
        notices=list(sign_off.notices(summary)),
        result=result,
        reason=reason,
        tiles=sign_off.headline(summary) or sign_off.best_figures(summary),
        fleet_working=sign_off.fleet_working(summary),
        money_tables=list(sign_off.money_tables(summary)),
        limit_tables=list(details.limit_tables(summary)),
        load_charts=charts.load_charts(summary),
        time_charts=charts.time_charts(summary, samples),
        stage_tables=stages.stage_tables(summary),
        breakdowns=list(details.breakdowns(summary, every_stage=True)),
        reasons=details.reasons_table(summary),
        errors=stages.error_table(summary),
        warnings=sign_off.warnings(summary),
        tested=record.tested(summary),
        tested_with=record.tested_with(summary),
        commands=commands,
    )
