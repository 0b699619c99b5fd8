"""An exporter that is told of made-up runs."""

from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from loadtest.config.settings import parse_settings
from loadtest.live.exporter import Exporter
from loadtest.runs import upgrade
from loadtest.runs.records import Health, Request, Run, Server, Stage, StageBegan, StageEnded
from loadtest.verdict.stage import measure_stage
from loadtest.verdict.summary import conclude
from tests.grafana.tools import get
from tests.support import free_port

STAGE = Stage(concurrency=2, seconds=100, warmup_s=0)


class Watched:
    def __init__(self):
        self.exporter, self.port = Exporter(), free_port()

    def configure(self, **flags):
        flags = {name.replace("_", "-"): text for name, text in flags.items()}
        self.settings = parse_settings({"metrics-port": str(self.port), **flags})
        self.exporter.configured(self.settings)

    def begin(self, kind="llm", name="first", model="m", **flags):
        self.configure(**flags)
        self.run = upgrade.run(
            Run(
                format=1,
                name=name,
                started_at="",
                scenario="chat",
                kind=kind,
                pattern="steady",
                flags={},
                seed=0,
                command="",
                server=Server(adapter="vllm", model=model),
                versions={},
                hardware={},
            )
        )
        return self.exporter.run_began(self.run, self.settings, Path())

    def summary(self, requests, problem=None):
        ended = StageEnded(0, 100, 100, [Health(requests=len(requests), mean_users=2)])
        began = StageBegan(STAGE, 0, 1)
        stage = measure_stage(began, ended, 100, requests, [], self.settings, self.run)
        return conclude(self.run, self.settings, [stage], [], problem)

    def page(self, path="/metrics"):
        with get(f"http://127.0.0.1:{self.port}{path}") as reply:
            return reply.read().decode()

    def rows(self):
        return [r for family in text_string_to_metric_families(self.page()) for r in family.samples]

    def value(self, name, **labels):
        rows = [row for row in self.rows() if row.name == f"loadtest_{name}"]
        values = [row.value for row in rows if labels.items() <= row.labels.items()]
        assert len(values) <= 1
        return values[0] if values else None


def reply(outcome="ok", start_s=1.0, **fields):
    usual = {"e2e_ms": 80, "ttft_ms": 50, "gaps_us": [10_000] * 3}
    return Request(0, start_s, outcome, **usual | {"input_tokens": 9, "output_tokens": 4} | fields)
