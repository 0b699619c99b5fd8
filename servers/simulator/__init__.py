"""A simulated LLM server with known costs. This module is its adapter, and imports no aiohttp."""

import sys
from dataclasses import replace

from servers.adapter import Command, Launch
from servers.adapters import vllm
from servers.adapters.openai import owned_by

OWNER = "loadtest-simulator"


def _command(launch: Launch) -> Command:
    model = [f"--model={launch.model}"] if launch.model else []
    module = [sys.executable, "-P", "-m", "servers.simulator"]
    return Command([*module, "--port", str(launch.port), *model, *launch.args])


ADAPTER = replace(
    vllm.ADAPTER,
    name="simulator",
    recognise=owned_by(OWNER),
    command=_command,
    simulated=True,
    tuning={
        "max-sequences": ("8", "16", "32", "64", "128"),
        "max-batch-tokens": ("256", "512", "2048", "8192"),
    },
)
