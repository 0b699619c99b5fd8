"""What a visit asks of a modelled server: lengths and cache keys, where a real one has text."""

import functools
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from loadtest.config.lengths import Length, parse_length
from loadtest.config.settings import Settings
from loadtest.runs.records import Stage
from loadtest.workload.replay import Replay, TraceRow
from servers.simulator.cache import BLOCK_TOKENS

_SAMPLED_VISITS = 1000
# Lengths are dealt in rounds, a few from each sample. A sample is thinned from a larger one.
_ROUND, _ROUNDS, _THINNED = 32, 16, 4


@dataclass(slots=True)
class Turn:
    """One request of a visit, and the pause after it."""

    input_tokens: int
    output_tokens: int
    block_keys: Sequence[int] = ()
    images: int = 0
    think_s: float = 0
    labels: dict[str, str] = field(default_factory=dict)
    cached_tokens: int = 0  # known to have been cached, for a request that was measured


Traffic = Callable[[Stage, random.Random, TraceRow | None], Sequence[Turn]]


def even_draws(length: Length, rng: random.Random) -> Iterator[int]:
    """Random lengths, of which every few dozen cover the whole distribution.

    The median of a hundred plain draws is 5% out by chance, and a prediction needs no such noise.
    """
    if not length.spread:
        yield from itertools.repeat(length.largest)
    while True:
        drawn = sorted(length.draw(rng) for _ in range(_ROUND * _ROUNDS * _THINNED))
        drawn = drawn[rng.randrange(_THINNED) :: _THINNED]
        for first in rng.sample(range(_ROUNDS), _ROUNDS):
            yield from rng.sample(drawn[first::_ROUNDS], _ROUND)


def synthetic(settings: Settings) -> Traffic:
    """The visits of the bundled scenarios: a chat, or with --turns a conversation."""
    turns = settings.turns if "turns" in settings.flags else 0

    # Each stage brings a generator of its own, and so starts its draws afresh.
    @functools.lru_cache(1)
    def draws(stage: Stage, rng: random.Random) -> Iterator[tuple[int, int]]:
        inputs = parse_length(stage.input_length or settings.input_tokens[0].text)
        outputs = parse_length(stage.output_length or settings.output_tokens.text)
        return zip(even_draws(inputs, rng), even_draws(outputs, rng), strict=True)

    def visit(stage: Stage, rng: random.Random, row: TraceRow | None) -> Sequence[Turn]:
        if row:
            return [Turn(max(row.input_tokens, 1), row.output_tokens, _keys_of_row(row))]
        lengths = list(itertools.islice(draws(stage, rng), turns or 1))
        shared = range(round(lengths[0][0] * settings.shared_prefix) // BLOCK_TOKENS)
        if not turns:
            return [Turn(*lengths[0], block_keys=shared)]
        return conversation(lengths, shared, settings.think_time, rng)

    return visit


def conversation(
    lengths: Sequence[tuple[int, int]], shared: Sequence[int], think_s: float, rng: random.Random
) -> list[Turn]:
    """Each turn sends all the earlier ones again. `lengths` are its new prompt's and answer's.

    `shared` are the keys of the start that it has in common with other visits.
    """
    own, turns, history = rng.getrandbits(60), [], 0
    for number, (prompt, answer) in enumerate(lengths, 1):
        keys = [*shared, *range(own + len(shared), own + (history + prompt) // BLOCK_TOKENS)]
        pause_s = rng.uniform(0.5, 1.5) * think_s
        turns.append(Turn(history + prompt, answer, keys, 0, pause_s, {"turn": str(number)}))
        history += prompt + answer
    return turns


def scaled(traffic: Traffic, prompts: float, answers: float) -> Traffic:
    """Every prompt and answer so many times as long. A prompt's shared part grows with it."""

    def visit(stage: Stage, rng: random.Random, row: TraceRow | None) -> Sequence[Turn]:
        return [
            replace(
                turn,
                input_tokens=max(round(turn.input_tokens * prompts), 1),
                output_tokens=max(round(turn.output_tokens * answers), 1),
                block_keys=[
                    hash((turn.block_keys[int(at / prompts)], at))
                    for at in range(int(len(turn.block_keys) * prompts))
                ],
            )
            for turn in traffic(stage, rng, row)
        ]

    return visit


def with_images(traffic: Traffic, images: int) -> Traffic:
    return lambda stage, rng, row: [replace(t, images=images) for t in traffic(stage, rng, row)]


def sample_of(
    traffic: Traffic, replay: Replay | None, stage: Stage | None = None
) -> tuple[list[Turn], int]:
    """Enough turns to show their mean lengths and nearly their longest, and how many visits."""
    rng, stage = random.Random(0), stage or Stage(seconds=1, warmup_s=0)
    rows: Iterable[TraceRow | None] = itertools.repeat(None, _SAMPLED_VISITS)
    if replay:
        rows = replay.share(0, max(replay.count // _SAMPLED_VISITS, 1))
    visits = [traffic(stage, rng, row) for row in rows]
    return [turn for visit in visits for turn in visit], len(visits)


def _keys_of_row(row: TraceRow) -> list[int]:
    """A key stands for its block and all before it, as in the cache."""
    keys: list[int] = []
    first = 0
    for number, block in enumerate(row.blocks, 1):
        first = hash((first, block))
        keys += range(first, first + number * row.block_tokens // BLOCK_TOKENS - len(keys))
    return keys[: row.input_tokens // BLOCK_TOKENS]
