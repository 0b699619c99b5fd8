"""Request lengths in tokens: a fixed number or a distribution."""

import math
import random
import re

import msgspec

# Work differs this much between two samples of real traffic, so a smaller gap changes no plan.
LENGTH_TOLERANCE = 0.1
# A chat template or a gateway's system prompt adds up to this many tokens to the shortest prompt.
TEMPLATE_TOKENS = 64
_LONGEST = 10_000_000
# Tails are cut here, so that the longest request can be checked against the context beforehand.
_DEVIATIONS = 4


class Length(msgspec.Struct, frozen=True):
    text: str
    shape: str
    mean: float
    spread: float = 0

    @property
    def largest(self) -> int:
        return round(self.mean + self.spread * (1 if self.shape == "uniform" else _DEVIATIONS))

    def draw(self, rng: random.Random) -> int:
        if not self.spread:
            return round(self.mean)
        if self.shape == "uniform":
            return rng.randint(round(self.mean - self.spread), self.largest)
        if self.shape == "normal":
            value = rng.gauss(self.mean, self.spread)
        else:
            variance = math.log1p((self.spread / self.mean) ** 2)
            value = rng.lognormvariate(math.log(self.mean) - variance / 2, math.sqrt(variance))
        return min(max(round(value), 1), self.largest)


def falls_short(got: float, wanted: float, slack: float = 1) -> bool:
    """`slack` is the tokens by which two ways of counting may differ."""
    return wanted - got > max(LENGTH_TOLERANCE * wanted, slack)


def parse_length(text: str) -> Length:
    if re.fullmatch(r"[1-9]\d*", text):
        length = Length(text, "fixed", int(text))
    elif (match := re.fullmatch(r"([1-9]\d*)-(\d+)", text)) and int(match[1]) <= int(match[2]):
        low, high = int(match[1]), int(match[2])
        length = Length(text, "uniform", (low + high) / 2, (high - low) / 2)
    elif match := re.fullmatch(r"(normal|lognormal):([1-9]\d*):(\d+)", text):
        length = Length(text, match[1], int(match[2]), int(match[3]))
    else:
        raise ValueError(
            "a number of tokens (512), a range (128-1024), normal:MEAN:SD or lognormal:MEAN:SD"
        )
    if length.mean > _LONGEST or length.spread > _LONGEST:
        raise ValueError(f"at most {_LONGEST:,} tokens")
    return length
