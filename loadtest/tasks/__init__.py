"""One module a kind of request. Nothing outside this package asks which kind a run is.

`Task`, `Call`, `Job` and `Response` are offered to plug-ins.
"""

from loadtest.tasks.registry import combined, find
from loadtest.tasks.task import Call, Job, Task
from servers.protocols.http import Response

__all__ = ["Call", "Job", "Response", "Task", "combined", "find"]
