"""Load-test an inference server: capacity within latency limits, replicas and cost.

    run = loadtest.run("chat", host="http://127.0.0.1:8000", rate=[2, 8], slo="ttft_p95<500ms")
    run.exit_code, run.summary["verdict"], pandas.DataFrame(run.requests())

Importing this loads neither Locust nor gevent, so nothing in the caller's process is patched.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["Run", "SetupError", "load", "run"]

if TYPE_CHECKING:
    from loadtest.api import Run, load, run
    from servers.errors import SetupError
else:

    def __getattr__(name: str) -> object:
        """Every verb and scenario imports this package, and few of them need these."""
        if name not in __all__:
            raise AttributeError(f"module 'loadtest' has no attribute '{name}'")
        return getattr(import_module("loadtest.api"), name)
