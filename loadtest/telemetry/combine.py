"""Joins the readings of one moment into a sample. A total with a part missing is left out."""

from collections.abc import Sequence

from loadtest.runs.sample import Sample
from loadtest.telemetry.gpus import GpuTotals
from loadtest.telemetry.reading import Gpu, Reading
from loadtest.telemetry.replicas import Replicas


class Combiner:
    """One for a run. `gpus` is --gpus: the indexes or UUIDs of the server's GPUs."""

    def __init__(self, gpus: Sequence[str] = ()) -> None:
        self._gpu_source: int | None = None
        self._gpu_totals = GpuTotals(gpus)
        self._replicas = Replicas()

    def sample(
        self,
        at_s: float,
        memory: Reading | None,
        nvml: Reading | None,
        server_pages: Sequence[Reading],
        gpu_pages: Sequence[Reading],
    ) -> Sample:
        """A source that is not in use is None."""
        server, remote = self._replicas.join(server_pages), _join(gpu_pages)
        gpus = self._gpu_totals.add_up(self._listed_gpus([remote, nvml or Reading(), server]))
        readings = filter(None, [memory, nvml, *server_pages, server, *gpu_pages, gpus])
        return Sample(
            at_s,
            server.values | (memory or remote).values | gpus.values,
            list(dict.fromkeys(problem for reading in readings for problem in reading.problems)),
            [gpu.name for gpu in gpus.gpus.values()],
        )

    def _listed_gpus(self, sources: list[Reading]) -> dict[str, Gpu]:
        """The first source that has GPUs is kept for the run, since each counts memory its way."""
        # The user's choice comes first, and is not replaced by a guess while it fails.
        if self._gpu_source is None and not sources[0].failed:
            self._gpu_source = next((at for at, source in enumerate(sources) if source.gpus), None)
        if self._gpu_source is None or sources[self._gpu_source].failed:
            return {}
        return sources[self._gpu_source].gpus


def _join(pages: Sequence[Reading]) -> Reading:
    if any(page.failed for page in pages):
        return Reading(failed=True)
    sizes = [page.values["rss_bytes"] for page in pages if "rss_bytes" in page.values]
    joined = Reading({"rss_bytes": sum(sizes)} if sizes else {})
    for page in pages:
        for uuid, gpu in page.gpus.items():
            joined.gpus.setdefault(uuid, gpu)  # Two pages may show the same GPU.
    return joined
