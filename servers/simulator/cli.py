"""`loadtest serve simulator`."""

import argparse
import contextlib
import math
import os
import resource
import sys

from servers.errors import SetupError
from servers.serving import listen, serve
from servers.simulator.api import Api
from servers.simulator.driver import Driver
from servers.simulator.machine import Machine

_CONTEXT_TOKENS = 131072
_MACHINE_HELP = {
    "step_ms": "the fixed cost of every step",
    "prefill_ms_per_token": "added to a step for each prompt token it computes",
    "decode_ms_per_sequence": "added to a step for each answer it extends",
    "context_ms_per_1k_tokens": "added to a step for each 1,000 tokens that its answers hold",
    "attention_ms_per_million": "added to a step for each million pairs of a prompt token and an "
    "earlier one",
    "overhead_ms": "the time each request takes to reach the queue",
    "max_sequences": "requests that run at once; the rest queue",
    "max_batch_tokens": "tokens in one step; longer prompts take several",
    "kv_cache_tokens": "the size of the KV cache",
}


def main(argv: list[str]) -> int:
    options = _parser().parse_args(argv)
    try:
        api = _api(options)
        listener, url = listen(options.host, options.port)
    except SetupError as error:
        print(error, file=sys.stderr)
        return 2
    with contextlib.suppress(ValueError, OSError):  # Every queued request holds a connection.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    print(f"Serving the simulated model {api.model} at {url}", flush=True)
    # Like vLLM, it aborts on a disconnect and closes a connection that is idle for 5 s.
    app = api.application()
    serve(app, listener, handler_cancellation=True, keepalive_timeout=5, shutdown_timeout=0.1)
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="loadtest serve simulator",
        description="A simulated LLM server with known costs. It runs no model.",
    )
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on (default %(default)s)")
    add("--port", type=int, default=8000, help="the port to listen on (default %(default)s)")
    add("--model", default="simulated-llm", help="the name it serves (default %(default)s)")
    add("--api-key-env", metavar="NAME", help="require the key held in this variable")
    for name, text in _MACHINE_HELP.items():
        default = getattr(Machine(), name)
        add(
            f"--{name.replace('_', '-')}",
            type=_count if isinstance(default, int) else _milliseconds,
            default=default,
            metavar="N",
            help=f"{text} (default {default})",
        )
    add(
        "--context-tokens",
        type=_count,
        metavar="N",
        help=f"the longest input plus output (default {_CONTEXT_TOKENS}, or a smaller KV cache)",
    )
    add("--no-prefix-caching", action="store_true", help="compute every prompt in full")
    return parser


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _milliseconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of milliseconds")


def _api(options: argparse.Namespace) -> Api:
    machine = Machine(**{name: getattr(options, name) for name in _MACHINE_HELP})
    context_tokens = options.context_tokens or min(_CONTEXT_TOKENS, machine.kv_cache_tokens)
    if context_tokens > machine.kv_cache_tokens:
        raise SetupError("The context does not fit the KV cache. Raise --kv-cache-tokens.")
    api_key = os.environ.get(options.api_key_env) if options.api_key_env else None
    if options.api_key_env and not api_key:
        raise SetupError("The variable that --api-key-env names is not set. Put the key in it.")
    return Api(
        driver=Driver(machine, options.model),
        model=options.model,
        context_tokens=context_tokens,
        prefix_caching=not options.no_prefix_caching,
        api_key=api_key,
    )
