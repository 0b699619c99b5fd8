"""The resident memory and the CPU time of a process tree."""

import contextlib

import psutil

from loadtest.telemetry.reading import Reading, failure


class Tree:
    """A process and its descendants. A later process that reuses the id is not mistaken for it."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._root: psutil.Process | None = None
        self._cpu_s = 0.0
        with contextlib.suppress(psutil.Error, ValueError, OverflowError):
            self._root = psutil.Process(pid)

    def processes(self) -> list[psutil.Process]:
        """Empty once the root has ended."""
        with contextlib.suppress(psutil.Error):
            root = self._root
            if root and root.is_running() and root.status() != psutil.STATUS_ZOMBIE:
                return [root, *root.children(recursive=True)]
        return []

    def cpu_so_far(self, seen_s: float) -> float:
        """A child that leaves the tree takes its time along, but a counter must not fall."""
        self._cpu_s = max(self._cpu_s, seen_s)
        return self._cpu_s


def read_memory(tree: Tree) -> Reading:
    """Each process's own pages, plus the largest one's share of mapped files and shared memory.

    Workers map the same libraries and weights, so adding up RSS would count those many times.
    PSS is exact, but reading it walks the server's page tables and holds up its allocations.
    """
    own, shared, cpu_s = 0, 0, 0.0
    for process in tree.processes():
        try:
            memory, cpu = process.memory_info(), process.cpu_times()
        except psutil.NoSuchProcess:
            continue
        except psutil.AccessDenied:
            return failure(f"Not allowed to read the memory of process {process.pid}")
        mapped = getattr(memory, "shared", 0)  # Only Linux tells.
        cpu_s += cpu.user + cpu.system + cpu.children_user + cpu.children_system
        own += memory.rss - mapped
        shared = max(shared, mapped)
    if not own + shared:
        return failure(f"Process {tree.pid} is not running, so its memory is unknown")
    return Reading({"rss_bytes": own + shared, "cpu_seconds": tree.cpu_so_far(cpu_s)})
