"""One look at the server, as a line of telemetry.jsonl."""

from typing import Annotated

import msgspec

# Far beyond any real reading, so that a damaged number counts as a damaged line.
Reading = Annotated[float, msgspec.Meta(ge=-1e18, le=1e18)]


class Sample(msgspec.Struct, omit_defaults=True):
    """A reading that could not be taken is absent from `values`, never 0.

    `values` holds the adapter's readings (`servers.adapter.GAUGES` and `COUNTERS`), and
    `rss_bytes`, `gpu_memory_bytes`, `gpu_memory_total_bytes`, `gpu_utilisation` (0 to 1, the mean
    over GPUs), `gpu_power_watts` and the counter `gpu_energy_joules`.
    """

    at_s: Reading
    values: dict[str, Reading]
    problems: list[str] = []
    gpus: list[str] = []
    host: str | None = None  # as in a request's record
