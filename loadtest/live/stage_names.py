"""The words for a stage that is still running, which the terminal and the web page share."""

from loadtest.figures.schema import StageFigures
from loadtest.runs.records import Stage


def load_name(stage: Stage | StageFigures, pattern: str = "steady") -> str:
    if stage.rate:
        return f"{stage.rate:.4g}/s"
    who = "camera" if pattern == "cameras" else "user"
    return f"{stage.concurrency} {who}{'' if stage.concurrency == 1 else 's'}"


def share_done(stage: Stage, elapsed_s: float) -> float:
    """Of the measured window: under 0 in the warm-up, and over 1 in the drain."""
    return (elapsed_s - stage.warmup_s) / stage.seconds


def phase_name(stage: Stage, elapsed_s: float) -> str:
    share = share_done(stage, elapsed_s)
    return "warm-up" if share < 0 else "drain" if share > 1 else f"{share:.0%}"
