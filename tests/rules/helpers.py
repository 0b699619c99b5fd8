"""What the tests of the seven rules share."""

import json
import textwrap

from tests.running import run

BRIEF = "--stage-time 1.5s --warmup-time 0.3s"


def write_rows(folder, rows):
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "--dataset rows.jsonl"


def write_scenario(folder, parent, visit, before=""):
    body = textwrap.indent(textwrap.dedent(visit).strip(), " " * 8)
    (folder / "own.py").write_text(
        f"from loadtest.swarm import *\n{before}\n\n"
        f"class Own({parent}):\n    def visit(self):\n{body}\n"
    )
    return "own.py"


def load(folder, scenario, server, flags="-u 2", **options):
    return run(f"loadtest run {scenario} --host {server.url} {BRIEF} {flags}", folder, **options)


def said(result):
    return " ".join(result.text.split())


def chat_events(*deltas, finish="stop", **usage):
    choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": finish}]
    counts = {"prompt_tokens": 10, "completion_tokens": len(deltas)} | usage
    events = [*({"choices": [choice]} for choice in choices), {"choices": [], "usage": counts}]
    return [*map(json.dumps, events), "[DONE]"]
