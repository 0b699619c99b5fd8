"""Joins the readings of one moment into a sample. A total with a part missing is left out."""

from collections.abc import Sequence

from loadtest.runs.sample import Sample
from loadtest.telemetry.reading import Gpu, Reading

_ENERGY = "gpu_energy_joules"
_SUMMED = ("gpu_memory_bytes", "gpu_memory_total_bytes", "gpu_power_watts")


class Combiner:
    """Remembers what it needs so that a gap never looks like a change in the server."""

    def __init__(self) -> None:
        self._gpu_source: int | None = None
        self._gpus_seen: set[str] = set()
        self._last_joules: dict[str, float] = {}
        self._joules = 0.0

    def sample(
        self,
        at_s: float,
        memory: Reading | None,
        nvml: Reading | None,
        server: Reading | None,
        gpu_pages: Sequence[Reading],
    ) -> Sample:
        """A source that is not in use is None."""
        readings = [each for each in (memory, nvml, server, *gpu_pages) if each]
        remote = _join(gpu_pages)
        values = {**(server.values if server else {}), **(memory or remote).values}
        gpus = self._choose_gpus([remote, nvml or Reading(), server or Reading()])
        problems = [problem for reading in readings for problem in reading.problems]
        self._gpus_seen.update(gpus)
        if gpus and len(gpus) < len(self._gpus_seen):
            problems.append("A GPU that was read earlier is missing")
        elif gpus:
            values |= self._totals(gpus)
        return Sample(
            at_s, values, list(dict.fromkeys(problems)), [gpu.name for gpu in gpus.values()]
        )

    def _choose_gpus(self, sources: list[Reading]) -> dict[str, Gpu]:
        """The first source that has GPUs is kept for the run, since each counts memory its way."""
        if self._gpu_source is None:
            for index, source in enumerate(sources):
                if source.failed and index == 0:  # The user's choice is not replaced by a guess.
                    return {}
                if source.gpus:
                    self._gpu_source = index
                    break
            else:
                return {}
        source = sources[self._gpu_source]
        return {} if source.failed else source.gpus

    def _totals(self, gpus: dict[str, Gpu]) -> dict[str, float]:
        known = set.intersection(*(set(gpu.values) for gpu in gpus.values()))
        sums = {key: sum(gpu.values[key] for gpu in gpus.values()) for key in known}
        totals = {key: sums[key] for key in _SUMMED if key in known}
        if "gpu_utilisation" in known:
            totals["gpu_utilisation"] = sums["gpu_utilisation"] / len(gpus)
        if _ENERGY in known:
            # Counted from our first look, so a GPU that joins does not bring its whole past.
            for uuid, gpu in gpus.items():
                joules = gpu.values[_ENERGY]
                self._joules += max(0, joules - self._last_joules.get(uuid, joules))
                self._last_joules[uuid] = joules
            totals[_ENERGY] = self._joules
        return totals


def _join(pages: Sequence[Reading]) -> Reading:
    if any(page.failed for page in pages):
        return Reading(failed=True)
    joined = Reading()
    for page in pages:
        if "rss_bytes" in page.values:
            joined.values["rss_bytes"] = (
                joined.values.get("rss_bytes", 0) + page.values["rss_bytes"]
            )
        for uuid, gpu in page.gpus.items():
            joined.gpus.setdefault(uuid, gpu)  # Two pages may show the same GPU.
    return joined
