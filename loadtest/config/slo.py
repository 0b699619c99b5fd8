"""The SLO as the user writes it: `ttft_p95<500ms,errors<1%`."""

import re

import msgspec

from loadtest.config import units

_FORM = (
    "limits such as 'ttft_p95<500ms,tpot_p95<60ms,errors<1%', in quotes: a percentile of ttft, "
    "itl, tpot or e2e with a time and its unit, or errors with a percentage above 0"
)


class Limit(msgspec.Struct, frozen=True):
    """At most the share `allowed` of samples may fail, or take longer than `threshold_ms`."""

    text: str
    metric: str
    allowed: float
    threshold_ms: float | None = None


def parse_slo(text: str) -> tuple[Limit, ...]:
    return tuple(_limit(re.sub(r"\s", "", part.lower())) for part in text.split(","))


def _limit(text: str) -> Limit:
    if match := re.fullmatch(r"errors<=?([\d.]+%)", text):
        limit = Limit(text, "errors", units.percent(match[1]))
    elif match := re.fullmatch(r"(ttft|itl|tpot|e2e)_p(\d\d?(?:\.\d+)?)<=?(\d.*[a-z])", text):
        allowed = round(1 - float(match[2]) / 100, 12)
        limit = Limit(text, match[1], allowed, units.some_seconds(match[3]) * 1000)
    else:
        raise ValueError(_FORM)
    if not 0 < limit.allowed < 1:
        raise ValueError(_FORM)
    return limit
