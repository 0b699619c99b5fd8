"""Load-test an inference server: capacity within latency limits, replicas and cost.

    run = loadtest.run("chat", host="http://127.0.0.1:8000", rate=[2, 8], slo="ttft_p95<500ms")
    run.exit_code, run.summary["verdict"], pandas.DataFrame(run.requests())

Importing this loads neither Locust nor gevent, so nothing in the caller's process is patched.
"""

from loadtest.api import Run, load, run
from servers.errors import SetupError

__all__ = ["Run", "SetupError", "load", "run"]
