"""`loadtest serve simulator`."""

import argparse
import contextlib
import os
import resource
import sys

from servers.errors import SetupError
from servers.flags import Flags, between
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
    try:
        options = _parser().parse_args(argv)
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


def _parser() -> Flags:
    parser = Flags("simulator", "A simulated LLM server with known costs. It runs no model.")
    parser.add("model", "NAME", "the name it serves", "simulated-llm")
    parser.add("api-key-env", "NAME", "require the key held in this variable")
    count, milliseconds = between(int, 1), between(float, 0)
    for name, text in _MACHINE_HELP.items():
        default = getattr(Machine(), name)
        kind = count if isinstance(default, int) else milliseconds
        parser.add(name.replace("_", "-"), "N", text, default, type=kind)
    longest = f"the longest input plus output (default: {_CONTEXT_TOKENS}, or a smaller KV cache)"
    parser.add("context-tokens", "N", longest, type=count)
    parser.add_argument("--no-prefix-caching", action="store_true", help="compute every prompt")
    return parser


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
