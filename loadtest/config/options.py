"""Every flag of a run: its help, its default and how its text is read.

All flags are declared as text, because Locust's web form ignores types and its messages to workers
carry only plain values. `settings.py` turns the text into values.
"""

import argparse
import json
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from loadtest.config import units
from loadtest.config.lengths import parse_length
from loadtest.config.slo import parse_slo


@dataclass(frozen=True)
class Option:
    name: str
    metavar: str  # empty for a switch
    help: str
    parse: Callable[[str], Any] = str
    default: str | None = None
    # Flags that run programs or may hold keys are neither shown in the web form nor taken from it.
    private: bool = False
    # Given twice on one command line, its values are joined by this. Otherwise the last one wins.
    joiner: str | None = None

    @property
    def field(self) -> str:
        return self.name.replace("-", "_")


def _switch(text: str) -> bool:
    return units.one_of("true", "false")(text) == "true"


def _json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ValueError("""a JSON object such as '{"temperature": 0}'""")
    return value


def _headers(text: str) -> dict[str, str]:
    found = [re.fullmatch(r"([\w.-]+):\s*([ -~]*)", line.strip()) for line in text.split("\n")]
    if not all(found):
        raise ValueError("'Name: value' in plain ASCII")
    return {match[1]: match[2] for match in found if match}


def _words(text: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(text))
    except ValueError:
        raise ValueError("arguments whose quotes are closed") from None


def _currency(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z]{3}", text):
        raise ValueError("a three-letter code such as INR or USD")
    return text.upper()


def _share(low: float, high: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        if not low <= (value := units.percent(text)) <= high:
            raise ValueError(f"a percentage from {low * 100:g}% to {high * 100:g}%")
        return value

    return parse


_count = units.whole(1, 1_000_000)
_time = units.some_seconds
# Far beyond what any set of workers can send, so a larger figure is a slip.
MOST_RATE, MOST_USERS = 100_000, 100_000


def _rate(text: str) -> float:
    if (rate := units.positive(text)) > MOST_RATE:
        raise ValueError(f"at most {MOST_RATE:,} arrivals a second")
    return rate


# fmt: off
SERVER = (
    Option("server", "NAME", "The adapter: vllm, llama.cpp, sglang, openai, onnx, triton, ... "
           "Detected when left out."),
    Option("model", "NAME", "The model. Detected when the server has only one."),
    Option("model-alias", "NAME,...", "Other names that the model's own replies carry. A reply "
           "under any other name counts as another model's.", units.several(str)),
    Option("launch", "NAME", "Start this server on loopback, and stop it afterwards.",
           private=True),
    Option("server-args", "TEXT", "More arguments for the launched server.", _words, private=True,
           joiner=" "),
    Option("server-python", "PATH", "The Python that has the launched server.", private=True),
    Option("start-timeout", "TIME", "How long a launched server may take to start.", _time, "20m"),
    Option("server-pid", "PID", "A running server's process, for peak memory.", units.whole(1)),
    Option("server-metrics-url", "URL,...", "The server's Prometheus page, where it is not the "
           "usual one, or a page for each replica.", units.several(str), private=True),
    Option("gpus", "N,...", "The server's GPUs, by index or UUID, where its machine has others.",
           units.several(str)),
    Option("gpu-metrics-url", "URL,...", "DCGM exporter, Triton or 'loadtest serve monitor' pages "
           "on the server's machine.", units.several(str), private=True),
    Option("provider", "NAME", "For a launched vision server: cpu, cuda or tensorrt.",
           units.one_of("cpu", "cuda", "tensorrt")),
    Option("precision", "NAME", "For a launched vision server: fp32, fp16 or int8.",
           units.one_of("fp32", "fp16", "int8")),
)
CONNECTION = (
    Option("api-key-env", "NAME", "The variable that holds the key. Left out, OPENAI_API_KEY goes "
           "to OpenAI's address or that of OPENAI_BASE_URL, and to no other.", private=True),
    Option("header", "'NAME: VALUE'", "An extra header; repeatable. ${VARIABLE} in the value is "
           "read from the environment.", _headers, private=True, joiner="\n"),
    Option("extra-body", "JSON", "Fields to add to each LLM request; null removes one.",
           _json_object, private=True),
    Option("ca-file", "PATH", "Certificates to trust instead of the system's.", private=True),
    Option("endpoint", "NAME", "The LLM route: chat or completions.",
           units.one_of("chat", "completions"), "chat"),
    Option("connect-timeout", "TIME", "Deadline for a connection.", _time, "10s"),
    Option("idle-timeout", "TIME", "Deadline for the first token, and for each next one.", _time,
           "60s"),
    Option("request-timeout", "TIME", "Deadline for a whole request.", _time, "10m"),
    Option("down-time", "TIME", "How long the server may be down before the run ends.", _time,
           "15s"),
)
LOAD = (
    Option("concurrency", "N,...", "Closed-loop stages: this many users, each sending again when "
           "answered (1,4,16 if no load is given).",
           units.several(units.whole(1, MOST_USERS))),
    Option("rate", "N,...", "Open-loop stages: arrivals a second.", units.several(_rate)),
    Option("sweep", "", "Find the most the server delivers, and the knee of its latency curve. "
           "It needs no SLO and no rates.", _switch, "false"),
    Option("find-capacity", "", "Search for the highest rate that meets the SLO.", _switch,
           "false"),
    Option("min-rate", "N", "The rate a search starts from, and the lowest it may try.", _rate),
    Option("max-rate", "N", "The highest rate a search or sweep may try.", units.positive, "1000"),
    Option("time-budget", "TIME", "The longest a search may take.", _time, "30m"),
    Option("stage-time", "TIME", "Each stage's measured window (30s, or 10s on a bundled server; "
           "two visits' time if that is longer).", _time),
    Option("warmup-time", "TIME", "Load before each window (5s, or one and a half visits' time if "
           "that is longer).", units.seconds),
    Option("arrivals", "NAME", "poisson, constant or bursty (also called gamma).",
           units.one_of("poisson", "constant", "bursty", "gamma"), "poisson"),
    Option("burstiness", "N", "For bursty arrivals, the gaps' deviation over their mean; Poisson's "
           "is 1.", units.positive, "2"),
    Option("max-in-flight", "N", "Arrivals beyond this many open visits are counted, not sent.",
           _count, "4096"),
    Option("trace", "PATH", "Recorded traffic to replay."),
    Option("speed-up", "N", "Replay the trace this many times as fast.", units.positive, "1"),
    Option("spike-rate", "N", "For a spike, arrivals a second in the burst (5 times --rate).",
           _rate),
    Option("spike-time", "TIME", "For a spike, the burst's length (a sixth of the stage).", _time),
    Option("fps", "N", "For cameras, the frames that each one takes a second.", _rate),
    Option("frame-stride", "N", "For cameras, send only every Nth frame (1).",
           units.whole(1, 100_000)),
    Option("seed", "N", "Repeat another run's arrivals, lengths and order of rows.",
           units.whole(0, 2**63)),
)
WORKLOAD = (
    Option("input-tokens", "N,...", "Prompt length: 512, 128-1024, normal:MEAN:SD or "
           "lognormal:MEAN:SD. A list sweeps.", units.several(parse_length), "256"),
    Option("output-tokens", "N", "Answer length, in the same forms. Your own prompts have no limit "
           "unless this is given.", parse_length, "128"),
    Option("shared-prefix", "PERCENT", "The share of each synthetic prompt that all have in "
           "common.", units.percent, "0%"),
    Option("dataset", "PATH", "Your prompts, or for vision your images."),
    Option("turns", "N", "Turns in a conversation.", _count, "4"),
    Option("think-time", "TIME", "The mean pause where a scenario calls think().", units.seconds,
           "2s"),
    Option("images", "PATH", "Images for vision-language chat (the bundled photos if left out)."),
    Option("images-per-request", "N", "Images in each request (1).", units.whole(1, 1024)),
    Option("uplink", "SPEED", "Send each request at this speed, such as 2Mbit/s.",
           units.bits_per_second),
    Option("preprocess", "TEXT", "How the client prepares tensors for a vision server."),
    Option("class-names", "PATH", "Class names, for a vision server that answers with scores."),
    Option("embedding-output", "NAME", "The output that is an embedding, for a vision model that "
           "looks like a classifier."),
    Option("save-text", "", "Keep prompts and answers in the run folder.", _switch, "false"),
)
# These only judge and price the records, so `loadtest report` can change them afterwards.
SIGN_OFF = (
    Option("slo", "LIMITS", "Such as 'ttft_p95<500ms,tpot_p95<60ms,errors<1%'.", parse_slo,
           joiner=","),
    Option("confidence", "PERCENT", "The confidence each limit is tested at.", _share(0.5, 0.9999),
           "95%"),
    Option("peak-rate", "N", "Requests a second that the fleet must carry.", units.positive),
    Option("peak-visits", "N", "The same in visits a second, such as conversations or jobs.",
           units.positive),
    Option("peak-users", "N", "The same in users or cameras at once, for a closed loop.",
           units.whole(1)),
    Option("average-rate", "N", "Requests a second over the month.", units.positive),
    Option("headroom", "PERCENT", "Capacity to leave unused at the peak.", _share(0, 0.99), "0%"),
    Option("spares", "N", "Replicas beyond those that carry the peak.", units.whole(0), "0"),
    Option("replicas", "N", "The fleet you plan, to check against the peak.", _count),
    Option("tested-replicas", "N", "How many replicas the tested address has behind it.", _count,
           "1"),
    Option("routing", "NAME", "'sticky' states that your balancer sends each conversation, or "
           "shared prefix, back to the replica that has it cached.", units.one_of("sticky")),
    Option("cold-start", "TIME", "How long a new replica takes to serve, for the autoscaler's "
           "reserve (as measured, with --launch).", _time),
    Option("doubling-time", "TIME", "The shortest time in which your traffic doubles, for the same "
           "reserve.", _time, "15m"),
    Option("price-per-hour", "N", "What one replica costs, before tax.", units.number),
    Option("currency", "CODE", "The report's currency, such as INR.", _currency),
    Option("exchange-rate", "N", "Units of --currency for one unit of the price.", units.positive),
    Option("tax", "PERCENT", "Tax on the price, such as 18%.", units.percent, "0%"),
)
OUTPUT = (
    Option("measure-cost-split", "", "Add three stages that measure the input:output cost ratio.",
           _switch, "false"),
    Option("out", "DIR", "The run folder (a new one under runs/ if left out)."),
    Option("metrics-port", "N", "Serve Prometheus metrics on this port.", units.whole(1, 65535),
           private=True),
    Option("metrics-host", "ADDRESS", "The address that --metrics-port binds.", str, "127.0.0.1",
           private=True),
)
# fmt: on

GROUPS = {
    "server": SERVER,
    "connection": CONNECTION,
    "load": LOAD,
    "workload": WORKLOAD,
    "sign-off": SIGN_OFF,
    "output": OUTPUT,
}
OPTIONS = {option.name: option for group in GROUPS.values() for option in group}
DEFAULTS = {name: option.default for name, option in OPTIONS.items() if option.default}
# These say how a server is launched, so they mean nothing for one that already runs.
LAUNCH_FLAGS = ("server-args", "server-python", "provider", "precision", "start-timeout")
# Each of these sets the demand, or the load, so a run takes only one of a kind.
PEAK_FLAGS = ("peak-rate", "peak-visits", "peak-users")
LOAD_FLAGS = ("concurrency", "rate", "sweep", "find-capacity", "trace")


def help_text(option: Option) -> str:
    """The help with its default, escaped for argparse."""
    default = f" Default: {option.default}." if option.default and option.metavar else ""
    return (option.help + default).replace("%", "%%")


def as_arguments(flags: Mapping[str, str]) -> list[str]:
    """The words of a command line that gives these flags."""
    words = []
    for name, text in flags.items():
        for value in text.split("\n") if name == "header" else [text]:
            if name in OPTIONS and not OPTIONS[name].metavar:
                words.append(f"--{name}")
            else:
                words += [f"--{name}={value}"] if value.startswith("-") else [f"--{name}", value]
    return words


def add_option(parser: "argparse._ActionsContainer", option: Option) -> argparse.Action:
    """A switch reads as True or False. Any other flag reads as text, or None if it was left out."""
    flag, told = f"--{option.name}", help_text(option)
    if not option.metavar:
        return parser.add_argument(flag, action="store_true", help=told)
    action = _AddUp if option.joiner else "store"
    return parser.add_argument(flag, action=action, metavar=option.metavar, help=told)


class _AddUp(argparse.Action):
    def __call__(self, _: object, namespace: object, text: Any, flag: str | None = None) -> None:
        joiner = OPTIONS[self.dest.replace("_", "-")].joiner or ""
        parts = [getattr(namespace, self.dest) or "", text]
        setattr(namespace, self.dest, joiner.join(part for part in parts if part.strip()))
