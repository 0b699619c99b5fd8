"""report.md: the report without its charts, for a pull request or a wiki."""

import re
from collections.abc import Iterable, Iterator

from loadtest.figures.schema import Summary
from loadtest.report import bill, details, glossary, notices, record, sign_off, stages
from loadtest.report.sections import sections
from loadtest.report.table import Fact, Table
from loadtest.report.text import moment, plain
from loadtest.verdict.summary import outcome


def markdown_report(summary: Summary, commands: list[str]) -> str:
    return "\n\n".join(filter(None, _blocks(summary, commands))) + "\n"


def escaped(text: str) -> str:
    """On one line, with nothing left that Markdown would read as markup."""
    text = re.sub(r"[\\`*_\[\]<>|&~#$@]", r"\\\g<0>", " ".join(plain(text).split()))
    return re.sub(r"^([-+=])(?=[-+= ])", r"\\\1", text)


def bullets(texts: Iterable[str]) -> str:
    return "\n".join(f"- {escaped(text)}" for text in texts)


def markdown_table(table: Table) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(cells)} |"

    lines = [
        f"### {escaped(table.title)}\n",
        line(escaped(f"{column.group} {column.name}") for column in table.columns),
        line("---" if column.words else "--:" for column in table.columns),
        *(line(map(escaped, row)) for row in table.rows),
    ]
    return "\n".join(lines) + (f"\n\n{escaped(table.note)}" if table.note else "")


def _blocks(summary: Summary, commands: list[str]) -> Iterator[str]:
    yield f"# {sign_off.title(summary)}: {escaped(sign_off.subject(summary))}"
    for word, text in notices.notices(summary):
        yield f"> **{word}.** {escaped(text)}"
    result, reason = outcome(summary)
    yield f"**{result.upper()}{notices.origin(summary)}.** {escaped(reason)}"
    yield _facts(sign_off.headline(summary))
    yield from (f"**{label}:** {escaped(text)}" for label, text in sign_off.remarks(summary))
    yield escaped(bill.fleet_working(summary))
    for section in sections(summary):
        yield f"## {escaped(section.title)}"
        yield from map(escaped, section.paragraphs)
        yield _facts(section.facts)
        yield from map(markdown_table, section.tables)
        yield _commands(section.commands)

    yield "## Figures"
    tables = [
        *bill.money_tables(summary),
        *details.limit_tables(summary),
        *stages.stage_tables(summary),
        *details.breakdowns(summary, every_stage=True),
        details.reasons_table(summary),
        stages.error_table(summary),
        stages.other_models_table(summary),
    ]
    yield "\n\n".join(markdown_table(t) for t in tables if t) or "No stage was measured."
    yield f"## Warnings\n\n{bullets(notices.warnings(summary)) or 'None.'}"
    yield f"## Assumptions\n\n{bullets(summary.assumptions) or 'None.'}"
    yield "## Server, hardware and versions"
    run = Fact("Run", f"{summary.name}, {moment(summary.started_at)}")
    yield _facts([run, *record.tested(summary), *record.tested_with(summary)])
    yield "## What the terms mean"
    yield _facts([*glossary.slo_in_words(summary), *glossary.terms(summary)])
    yield "## To repeat it"
    yield _commands(commands)


def _commands(commands: Iterable[str]) -> str:
    """Indented, since a fence could be closed by the command's own text."""
    return "\n".join(f"    {line}" for line in plain("\n".join(commands)).splitlines())


def _facts(facts: Iterable[Fact]) -> str:
    return bullets(f"{fact.name}: {fact.in_full}" for fact in facts)
