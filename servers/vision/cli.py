"""`loadtest serve onnx`, which is also `python -m servers.vision`."""

import os
import signal
import sys

from servers.adapters.onnx import require_runtime
from servers.errors import SetupError
from servers.serving import listen, serve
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
        # A taken port should not cost a model's loading time.
        listen(options.host, options.port)[0].close()
        _serve(options)
    except SetupError as error:
        print(" ".join(str(error).split()), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        pass
    return 0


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
        listener, url = listen(options.host, options.port)
        print(f"Pre-processing: {model.recipe}", *model.notes, sep="\n")
        print(f"Serving {model.name} ({model.provider}, {model.precision}) at {url}", flush=True)
        # With cancellation, a client that gave up frees its place in the queue.
        serve(make_app(service), listener, handler_cancellation=True, shutdown_timeout=SHUTDOWN_S)
    finally:
        service.close()
