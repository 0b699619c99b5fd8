"""What one source of telemetry gives at one moment."""

from dataclasses import dataclass, field


@dataclass
class Gpu:
    """One GPU's figures, under the `gpu_` names of `Sample.values`."""

    name: str
    values: dict[str, float] = field(default_factory=dict)


@dataclass
class Reading:
    values: dict[str, float] = field(default_factory=dict)
    gpus: dict[str, Gpu] = field(default_factory=dict)  # By UUID.
    problems: list[str] = field(default_factory=list)
    failed: bool = False


def failure(problem: str) -> Reading:
    return Reading(problems=[problem], failed=True)
