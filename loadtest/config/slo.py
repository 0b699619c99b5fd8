"""The SLO as the user writes it: `ttft_p95<500ms,e2e_p95[label=Hindi]<4s,errors<1%`."""

import re
from collections.abc import Mapping, Sequence

import msgspec

from loadtest.config import units

_FORM = (
    "limits such as 'ttft_p95<500ms,tpot_p95<60ms,errors<1%', in quotes: a percentile of ttft, "
    "itl, tpot, e2e or visit with a time and its unit; errors or dropped with a percentage above "
    "0; or a floor such as accuracy>90% or valid>99%. One group is written "
    "ttft_p95[label=Hindi]<800ms"
)
_LIMIT = re.compile(r"([^\[<>]+)(?:\[([^=\]]+)=([^\]]+)\])?\s*([<>])=?(.+)")
_PERCENTILE = re.compile(r"(ttft|itl|tpot|e2e|visit)_p(\d\d?(?:\.\d+)?)")
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[]*\])")
_CEILINGS, _FLOORS = ("errors", "dropped"), ("accuracy", "valid")


class Limit(msgspec.Struct, frozen=True):
    """At most the share `allowed` of samples may miss: fail, be wrong, or pass `threshold_ms`."""

    text: str
    metric: str
    allowed: float
    threshold_ms: float | None = None
    group: tuple[str, str] | None = None  # a label's name and value, if it is for those alone

    @property
    def is_floor(self) -> bool:
        """Whether it names the share that must be good, as accuracy>90% does."""
        return self.metric in _FLOORS

    def covers(self, labels: Mapping[str, str]) -> bool:
        """Letter case is ignored, so [label=hindi] covers the rows labelled Hindi."""
        if not self.group:
            return True
        name, value = (part.casefold() for part in self.group)
        return any(n.casefold() == name and v.casefold() == value for n, v in labels.items())


# Holds where the SLO says nothing about errors, or a server could pass by refusing the hard part.
IMPLIED_ERRORS = Limit("errors<1%", "errors", 0.01)


def with_implied(slo: Sequence[Limit]) -> tuple[Limit, ...]:
    """The SLO, and the limit on errors that holds if it has none."""
    own = any(limit.metric == "errors" and not limit.group for limit in slo)
    return tuple(slo) if own or not slo else (*slo, IMPLIED_ERRORS)


def parse_slo(text: str) -> tuple[Limit, ...]:
    """A limit that is given twice counts once."""
    return tuple(dict.fromkeys(_limit(part) for part in _COMMA_OUTSIDE_BRACKETS.split(text)))


def _limit(text: str) -> Limit:
    if not (match := _LIMIT.fullmatch(text.strip())):
        raise ValueError(_FORM)
    name, amount = _squeezed(match[1]), _squeezed(match[5])
    group = (match[2].strip(), match[3].strip()) if match[2] else None
    comparison = _squeezed(match.string[match.start(4) :])
    written = name + (f"[{'='.join(group)}]" if group else "") + comparison
    if match[4] == "<" and name in _CEILINGS and amount.endswith("%"):
        limit = Limit(written, name, units.percent(amount), group=group)
    elif match[4] == ">" and name in _FLOORS and amount.endswith("%"):
        limit = Limit(written, name, round(1 - units.percent(amount), 12), group=group)
    elif match[4] == "<" and (timed := _PERCENTILE.fullmatch(name)) and amount[-1:].isalpha():
        threshold_ms = units.some_seconds(amount) * 1000
        limit = Limit(written, timed[1], _share_above(timed[2]), threshold_ms, group)
    else:
        raise ValueError(_FORM)
    if not 0 < limit.allowed < 1:
        raise ValueError(_FORM)
    return limit


def _share_above(percentile: str) -> float:
    """Read as written, p0.95 would let 99.05% of the requests be slow."""
    if 0 < float(percentile) <= 1 or percentile.startswith("0"):
        raise ValueError("a percentile out of 100, such as ttft_p95 for the quantile 0.95")
    return round(1 - float(percentile) / 100, 12)


def _squeezed(text: str) -> str:
    return re.sub(r"\s", "", text.lower())
