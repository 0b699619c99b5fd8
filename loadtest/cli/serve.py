"""`loadtest serve NAME`: one of the bundled servers, in the foreground."""

from importlib import import_module

from servers.errors import SetupError

_SERVERS = {
    "simulator": "servers.simulator.cli",
    "onnx": "servers.vision.cli",
    "monitor": "loadtest.telemetry.monitor",
}


def main(argv: list[str]) -> int:
    if argv[:1] in (["-h"], ["--help"]):
        print(f"usage: loadtest serve {{{','.join(_SERVERS)}}} [--help] ...")
        return 0
    if not argv or argv[0] not in _SERVERS:
        raise SetupError(
            f"loadtest serve takes one of: {', '.join(_SERVERS)}. "
            "To start another server for a run, use 'loadtest run --launch NAME'."
        )
    code: int = import_module(_SERVERS[argv[0]]).main(argv[1:])
    return code
