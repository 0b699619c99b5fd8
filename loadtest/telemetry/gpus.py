"""Which of a machine's GPUs count as the server's, and their totals.

A node's page lists every GPU, whoever uses it. Those named with --gpus, or on which NVML shows the
server's processes, are known to be the server's, and their utilisation is a mean. Otherwise every
GPU that holds a model counts, and utilisation is the busiest one's: one busy GPU among eight must
not read as a server that is mostly idle.
"""

from collections.abc import Sequence

from loadtest.telemetry.reading import Gpu, Reading, failure

_ENERGY = "gpu_energy_joules"
_SUMMED = ("gpu_memory_bytes", "gpu_memory_total_bytes", "gpu_power_watts")
# An unused GPU shows a few MiB in use. The smallest CUDA program takes a few hundred.
_UNUSED_BYTES = 64 * 2**20


def in_use(gpu: Gpu) -> bool:
    """True too where its memory is unknown."""
    return gpu.values.get("gpu_memory_bytes", _UNUSED_BYTES) >= _UNUSED_BYTES


def named(name: str, uuid: str, index: str | None) -> bool:
    """Does this entry of --gpus mean that GPU? As in CUDA, a UUID's beginning is enough."""
    if name.isdecimal():
        return index == str(int(name))
    return uuid.lower().removeprefix("gpu-").startswith(name.lower().removeprefix("gpu-"))


class GpuTotals:
    """Remembers the GPUs it has counted, so that a gap never looks like a change in the server."""

    def __init__(self, selected: Sequence[str] = ()) -> None:
        self._selected = selected
        self._counted: set[str] = set()
        self._last_joules: dict[str, float] = {}
        self._joules = 0.0

    def add_up(self, listed: dict[str, Gpu]) -> Reading:
        """The totals, and the GPUs that are in them. A total with a part missing is left out."""
        if not listed:
            return Reading()
        if unknown := [name for name in self._selected if not _matching(name, listed)]:
            choices = ", ".join(gpu.index or uuid for uuid, gpu in listed.items())
            return failure(f"--gpus: there is no GPU {unknown[0]}. Choose among: {choices}")
        self._counted.update(self._choose(listed))
        if not self._counted <= listed.keys():
            return failure("A GPU that was read earlier is missing")
        gpus = {uuid: gpu for uuid, gpu in listed.items() if uuid in self._counted}
        known = bool(self._selected) or all(gpu.ours for gpu in gpus.values())
        reading = Reading(self._totals(gpus, known), gpus)
        if not known and len(gpus) > 1:
            reading.problems.append(
                "Several GPUs are in use, and they may not all be the server's. Utilisation is the "
                "busiest one's; memory and power are totals. Name the server's GPUs with --gpus"
            )
        return reading

    def _choose(self, listed: dict[str, Gpu]) -> list[str]:
        if self._selected:
            return [uuid for name in self._selected for uuid in _matching(name, listed)]
        used = [uuid for uuid, gpu in listed.items() if gpu.ours or in_use(gpu) or _working(gpu)]
        return used or ([] if self._counted else list(listed))

    def _totals(self, gpus: dict[str, Gpu], known: bool) -> dict[str, float]:
        given = set.intersection(*(set(gpu.values) for gpu in gpus.values()))
        each = {key: [gpu.values[key] for gpu in gpus.values()] for key in given}
        totals = {key: sum(each[key]) for key in _SUMMED if key in given}
        if busy := each.get("gpu_utilisation"):
            totals["gpu_utilisation"] = sum(busy) / len(busy) if known else max(busy)
        if _ENERGY in given:
            # Counted from our first look, so a GPU that joins does not bring its whole past.
            for uuid, joules in zip(gpus, each[_ENERGY], strict=True):
                self._joules += max(0, joules - self._last_joules.get(uuid, joules))
                self._last_joules[uuid] = joules
            totals[_ENERGY] = self._joules
        return totals


def _matching(name: str, listed: dict[str, Gpu]) -> list[str]:
    return [uuid for uuid, gpu in listed.items() if named(name, uuid, gpu.index)]


def _working(gpu: Gpu) -> bool:
    return gpu.values.get("gpu_utilisation", 0) > 0
