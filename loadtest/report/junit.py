"""junit.xml. Only the verdict can fail, since a search that passes has stages that do not."""

from xml.etree import ElementTree

from loadtest.figures.schema import StageFigures
from loadtest.report import notices
from loadtest.report.sections import findings
from loadtest.report.sign_off import Lead
from loadtest.report.stages import result_of, stage_name
from loadtest.report.text import number, plain
from loadtest.verdict.summary import EXIT_MISSED, EXIT_NO_CONCLUSION, exit_code


def junit_xml(lead: Lead) -> bytes:
    summary = lead.summary
    caveats = ", ".join(dict.fromkeys(word.lower() for word, _ in lead.notices))
    root = ElementTree.Element("testsuites")
    suite = _add(root, "testsuite", name="loadtest" + (f" ({caveats})" if caveats else ""))

    def case(name: str, seconds: float, problem: str | None, reason: str, output: str) -> None:
        group = f"loadtest.{summary.scenario}"
        added = _add(suite, "testcase", classname=group, name=name, time=f"{seconds:.3f}")
        if problem:
            _add(added, problem, message=reason)
        _add(added, "system-out").text = plain(output)

    lines = [
        lead.subject,
        *(f"{word}: {text}" for word, text in [*lead.notices, (lead.result, lead.reason)]),
        *map(str, lead.facts),
        *(f"{label}: {text}" for label, text in lead.remarks),
        *(command for section in findings(summary) for command in section.commands),
        *notices.warnings(summary),
    ]
    problem = {EXIT_MISSED: "failure", EXIT_NO_CONCLUSION: "error"}.get(exit_code(summary))
    case("verdict", 0, problem, lead.reason, "\n".join(lines))
    for stage in summary.stages:
        why = _why_not_passed(stage)
        output = f"{number(stage.requests_per_s)} requests/s, {stage.requests.failed:,} failed"
        name = f"stage {stage_name(stage, summary)}"
        case(name, stage.seconds, "skipped" if why else None, why, output)

    counted = {"failures": "failure", "errors": "error", "skipped": "skipped", "tests": "testcase"}
    for attribute, tag in counted.items():
        suite.set(attribute, str(len(suite.findall(f".//{tag}"))))
    ElementTree.indent(root)
    document: bytes = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return document + b"\n"


def _why_not_passed(stage: StageFigures) -> str:
    if stage.set_aside:
        return f"Set aside. {stage.set_aside}"
    if not stage.valid:
        return " ".join(stage.warnings) or "Invalid."
    if stage.slo and stage.slo.result != "pass":
        return f"{result_of(stage)}: {stage.slo.reason}"
    return "" if stage.requests.ok else "No request succeeded."


def _add(parent: ElementTree.Element, tag: str, **attributes: str) -> ElementTree.Element:
    """Control characters are not allowed in XML, even escaped."""
    return ElementTree.SubElement(parent, tag, {n: plain(text) for n, text in attributes.items()})
