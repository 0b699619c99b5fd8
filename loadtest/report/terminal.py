"""The result on one screen."""

from pathlib import Path

from loadtest.analysis.figures import Summary
from loadtest.report.text import number


def print_summary(summary: Summary, folder: Path) -> None:
    for s in summary.stages:
        print(
            s.concurrency,
            s.rate,
            s.valid,
            s.requests,
            number(s.requests_per_s),
            number(s.output_tokens_per_s),
            s.ttft_ms and s.ttft_ms.p50,
            s.e2e_ms and s.e2e_ms.p95,
            s.errors,
            s.warnings,
        )
    print(summary.warnings, summary.problem, summary.verdict, folder)
