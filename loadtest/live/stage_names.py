"""The words for a stage that is still running, which the terminal and the web page share."""

from loadtest.runs.records import Stage


def share_done(stage: Stage, elapsed_s: float) -> float:
    """Of the measured window: under 0 in the warm-up, and over 1 in the drain."""
    return (elapsed_s - stage.warmup_s) / stage.seconds


def phase_name(stage: Stage, elapsed_s: float) -> str:
    share = share_done(stage, elapsed_s)
    return "warm-up" if share < 0 else "drain" if share > 1 else f"{share:.0%}"
