"""What one source of telemetry gives at one moment."""

from dataclasses import dataclass, field


@dataclass
class Gpu:
    """One GPU's figures, under the `gpu_` names of `Sample.values`."""

    name: str
    values: dict[str, float] = field(default_factory=dict)
    index: str | None = None  # as nvidia-smi numbers it, where the source tells
    ours: bool = False  # the server is known to use it


@dataclass
class Reading:
    values: dict[str, float] = field(default_factory=dict)
    gpus: dict[str, Gpu] = field(default_factory=dict)  # By UUID.
    problems: list[str] = field(default_factory=list)
    failed: bool = False
    late: bool = False  # it failed only by missing this sample, so the source may be up
    started_at: float | None = None  # of the process that answered, which tells replicas apart


def failure(problem: str) -> Reading:
    return Reading(problems=[problem], failed=True)
