"""The real runs that a prediction points to: one to confirm it, and one to widen its fit."""

import statistics

from loadtest.config.options import LOAD_FLAGS, SIGN_OFF
from loadtest.runs import provenance
from loadtest.tools.prediction.question import OF_A_LOAD, Question
from loadtest.tools.prediction.traffic import sample_of

_ANY_ADDRESS = {"host": "YOUR-SERVER"}
_A_BALANCER = {"host": "YOUR-BALANCER"}
_OF_ONE_SERVER = ("launch", "server-args", "server-python", "provider", "precision", "server-pid")


def confirming(question: Question) -> str:
    flags, scenario = _runnable(question)
    if question.balancer:
        flags = {n: text for n, text in flags.items() if n not in _OF_ONE_SERVER} | _A_BALANCER
    return provenance.command(scenario, flags, None)


def settling(question: Question, users: int) -> str:
    """This traffic on one replica, alone and in a batch as large as the prediction needs."""
    flags, scenario = _runnable(question, trace=False)
    unwanted = {*OF_A_LOAD, "max-in-flight", *(option.name for option in SIGN_OFF)}
    flags = {name: text for name, text in flags.items() if name not in unwanted}
    flags["concurrency"] = ",".join(map(str, sorted({1, max(users // 4, 1), users})))
    steady = {"spike": "chat", "soak": "chat", "cameras": "vision"}.get(scenario, scenario)
    return provenance.command(steady, flags, None)


def _runnable(question: Question, trace: bool = True) -> tuple[dict[str, str], str]:
    """Lengths that `run` has no flag for become synthetic ones with the same mean and spread."""
    flags, scenario = dict(question.settings.flags), question.scenario
    if question.rescaled or (question.replay and not trace):
        turns, _ = sample_of(question.traffic, question.replay)
        for name in ("dataset", "trace", "speed-up", "turns", "think-time"):
            flags.pop(name, None)
        flags["input-tokens"] = _like([turn.input_tokens for turn in turns])
        if any(turn.output_tokens > 1 for turn in turns):
            flags["output-tokens"] = _like([turn.output_tokens for turn in turns])
            scenario = question.pattern.name if "rate" in question.pattern.flags else "chat"
            scenario = "chat" if question.pattern.steady else scenario
        if question.replay and not flags.keys() & LOAD_FLAGS:
            flags["rate"] = f"{question.replay.count / question.replay.seconds:.3g}"
    return ({} if question.names_its_server else _ANY_ADDRESS) | flags, scenario


def _like(lengths: list[int]) -> str:
    mean, deviation = round(statistics.fmean(lengths)), round(statistics.pstdev(lengths))
    return f"lognormal:{mean}:{deviation}" if deviation else str(mean)
