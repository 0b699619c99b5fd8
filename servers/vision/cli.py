"""`loadtest serve onnx`, which is also `python -m servers.vision`."""

import os
import signal
import socket
import sys

from servers.adapters.onnx import require_runtime
from servers.errors import SetupError
from servers.serving import BACKLOG, serve
from servers.vision.options import Options, parse

SHUTDOWN_S = 5.0


def main(argv: list[str]) -> int:
    """Serve until interrupted. The result is the exit code."""
    # Both libraries read these when they are imported.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    # So that being stopped during a download or calibration ends that work and clears its files.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        options = parse(argv)
        require_runtime(options.provider)
        _listen(options).close()  # a taken port should not cost a model's loading time
        _serve(options)
    except SetupError as error:
        print(" ".join(str(error).split()), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        pass
    return 0


def _listen(options: Options) -> socket.socket:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        return socket.create_server((options.host, options.port), family=family, backlog=BACKLOG)
    except OSError as error:
        raise SetupError(
            f"Cannot listen on {options.host}:{options.port}: {error.strerror}. "
            "Choose another --port or --host."
        ) from None


def _serve(options: Options) -> None:
    # Imported late: --help and the advice on a missing extra must work without the runtime.
    import onnxruntime

    from servers.vision.app import make_app
    from servers.vision.model import load
    from servers.vision.service import Service

    onnxruntime.disable_telemetry_events()
    model = load(options)
    service = Service(model, options)
    try:
        listener = _listen(options)
        print(f"Pre-processing: {model.recipe}", *model.notes, sep="\n")
        print(
            f"Serving {model.name} ({model.provider}, {model.precision}) "
            f"at http://{options.host}:{options.port}",
            flush=True,
        )
        # With cancellation, a client that gave up frees its place in the queue.
        serve(make_app(service), listener, handler_cancellation=True, shutdown_timeout=SHUTDOWN_S)
    finally:
        service.close()
