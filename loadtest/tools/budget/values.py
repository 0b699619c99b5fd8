"""The kinds of number in a plan, as people type them: "18%", "7B", "3m" or "500 INR".

Each parser raises ValueError saying what it expected.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from typing import Annotated

from msgspec import Meta

from loadtest.config import units
from loadtest.config.options import OPTIONS
from loadtest.cost.prices import hourly_cost

_SUFFIXES = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
# Dividing by less gives fleets and bills that are too large to work with.
LEAST_DIVISOR = 1e-6
_LARGEST = 1e12  # as in a flag

Amount = Annotated[float, Meta(ge=0, le=_LARGEST)]
Divisor = Annotated[float, Meta(ge=LEAST_DIVISOR, le=_LARGEST)]


class Currency(str):
    parse = staticmethod(OPTIONS["currency"].parse)


class Seconds(float):
    parse = staticmethod(units.seconds)


class SomeSeconds(float):
    parse = staticmethod(units.some_seconds)


class Count(float):
    @staticmethod
    def parse(text: str) -> float:
        match = re.fullmatch(r"(\d+\.?\d*(?:E\+?\d{1,2})?)\s*([KMBT]?)", text.upper())
        if not match or not 1 <= (value := Decimal(match[1]) * _SUFFIXES[match[2]]) <= 10**18:
            raise ValueError('a count such as 7e9, "350M", "7B" or "1.5T"')
        return float(value)


class Share(float):
    low, high = 0.0, 1.0

    @classmethod
    def parse(cls, text: str) -> float:
        with suppress(ValueError):
            if cls.low <= (value := units.percent(text)) <= cls.high:
                return value
        span = f"{cls.low * 100:g}% to {cls.high * 100:g}%"
        raise ValueError(f'a percentage from {span}, in quotes with its sign ("18%")')


class Headroom(Share):
    high = 0.99  # at 100%, a replica would carry nothing


class Efficiency(Share):
    low = 0.001  # it is divided by


class Price(float):
    """In the budget's currency. It takes the plan's own `price_parser` to read one."""


def price_parser(currency: str | None, rate: float | None, unsure: bool) -> Callable[[str], float]:
    """A bare number is converted at `rate`, or refused if we are `unsure` of its currency."""

    def parse(text: str) -> float:
        own = currency and text.upper().endswith(currency)  # as in "500 INR"
        try:
            amount = units.number(text[:-3] if own else text)
        except ValueError as expected:
            also = f', or "500 {currency}"' if currency else ""
            raise ValueError(f"{expected}{also}") from None
        if amount and unsure and not own:
            raise ValueError(
                f'its currency, as in "{text} {currency}", since the run was priced in '
                "another. Or give exchange_rate, which converts every bare price"
            )
        return amount if own else hourly_cost(amount, rate, tax=0)

    return parse
