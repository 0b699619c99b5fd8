"""One module a kind of request. The names here are what a plug-in imports."""

from loadtest.config.measures import Measure
from loadtest.tasks.task import Call, Job, Task
from servers.protocols.http import Response

__all__ = ["Call", "Job", "Measure", "Response", "Task"]
