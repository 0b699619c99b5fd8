"""A simulated LLM server with known costs. This module is its adapter, and imports no aiohttp."""

import sys
from dataclasses import replace

from servers.adapter import Command, Facts, Get, Launch
from servers.adapters import vllm
from servers.adapters.openai import owned_by
from servers.simulator.machine import Machine

OWNER = "loadtest-simulator"
_TUNED = ("max_sequences", "max_batch_tokens")


def _command(launch: Launch) -> Command:
    model = [f"--model={launch.model}"] if launch.model else []
    module = [sys.executable, "-P", "-m", "servers.simulator"]
    return Command([*module, "--port", str(launch.port), *model, *launch.args])


def _describe(get: Get, model: str) -> Facts:
    sizes = {name.replace("_", "-"): str(getattr(Machine(), name)) for name in _TUNED}
    return replace(vllm.ADAPTER.describe(get, model), takes_cache_salt=True, flags=sizes)


ADAPTER = replace(
    vllm.ADAPTER,
    name="simulator",
    recognise=owned_by(OWNER),
    describe=_describe,
    command=_command,
    has_negation=lambda switch: False,
    simulated=True,
    tuning={
        "max-sequences": ("8", "16", "32", "64", "128"),
        "max-batch-tokens": ("256", "512", "2048", "8192"),
    },
)
