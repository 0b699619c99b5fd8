"""What lets someone check or repeat a run: its server, versions, hardware and commands."""

import shlex
from contextlib import suppress
from datetime import datetime
from pathlib import Path

from loadtest.analysis.figures import Summary
from loadtest.config.options import SIGN_OFF
from loadtest.report.sign_off import starts
from loadtest.report.table import Fact
from loadtest.runs.folder import Reader
from servers.errors import SetupError


def started(summary: Summary) -> str:
    try:
        return f"{datetime.fromisoformat(summary.started_at):%Y-%m-%d %H:%M %Z}".strip()
    except ValueError:
        return summary.started_at


def tested(summary: Summary) -> list[Fact]:
    server = summary.server
    stage = next((stage for stage in summary.stages if stage.input_tokens), None)
    lengths = {stage.input_length for stage in summary.stages if stage.role != "cost-split"}
    size = None
    if stage and stage.input_tokens and len(lengths) == 1:
        size = f"{stage.input_tokens.mean:,.0f} in"
        size += f", {stage.output_tokens.mean:,.0f} out" if stage.output_tokens else ""
        size += f" (stage {stage.index + 1})"
    found = {
        "Scenario": summary.scenario,
        "SLO": summary.flags.get("slo", "").replace(",", ", "),
        "Mean tokens": size,
        "Dataset": summary.flags.get("dataset"),
        "Trace": summary.flags.get("trace"),
        "Model": server.model,
        "Server": server.adapter,
        "Server version": server.version,
        "Address": server.url,
        "Provider used": server.provider,
        "Precision": server.precision,
        "Context": f"{server.context_tokens:,} tokens" if server.context_tokens else None,
    }
    return [*(Fact(name, value) for name, value in found.items() if value), *starts(summary)]


def tested_with(summary: Summary) -> list[Fact]:
    hardware = [Fact(name[:1].upper() + name[1:], text) for name, text in summary.hardware.items()]
    return [*hardware, *(Fact(name, text) for name, text in summary.versions.items())]


def commands(folder: Path, summary: Summary) -> list[str]:
    """The run's command, and then the one that judged or priced it anew, if one did."""
    original = summary.flags
    with suppress(SetupError):
        original = Reader(folder).run().flags
    changed = [
        word
        for option in SIGN_OFF
        if (text := summary.flags.get(option.name)) not in (None, original.get(option.name))
        for word in (f"--{option.name}", str(text))
    ]
    again = [shlex.join(["loadtest", "report", "RUN", *changed])] if changed else []
    return [summary.command, *again]
