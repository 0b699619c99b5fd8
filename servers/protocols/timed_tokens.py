"""How many tokens a model made between a stream's first chunk and its last: TPOT's divisor.

Usually that is all but the first. It is fewer where the usage counts tokens that were made outside
that span, and dividing by those would make the server look faster than it is:

| the stream | how it shows |
|---|---|
| has several choices | the chunks of the others |
| hides its reasoning, or sends a summary of it | `reasoning_tokens`, and few chunks for them |
| hides tokens and does not say so | too little text for the count |
| sends nothing for its last tokens | a silence before the finish reason |
| starts with a chunk of many tokens | that chunk's share of the text |
"""

import re

import numpy as np

from servers.protocols.openai import ChatStream

# No tokenizer is at hand, so text gives bounds. A token seldom spans two words, and seldom is
# shorter than five ASCII letters or one byte of anything else.
_words = re.compile(rb" ?[A-Za-z\x80-\xff]+| ?\d+| ?[^\sA-Za-z\d\x80-\xff]+|\s+").findall
_shortest_tokens = re.compile(rb" ?[A-Za-z]{1,5}| ?\S|\s").findall
# A count this far above the upper bound is not explained by rare words.
_TOO_MANY_FOR_THE_TEXT = 1.25
# Reasoning with this many times the answer's tokens in each chunk is a summary.
_SUMMARY = 1.5
# Hidden tokens were made inside the span if one pause was long enough for this share of them.
_PAUSE_EXPLAINS = 0.7
# One long token looks like up to four, so within a tenth such a first chunk is taken for one. That
# keeps TPOT as other tools define it, unless the difference matters.
_LONG_TOKEN, _SMALL_SHARE = 4, 0.1


def timed_tokens(stream: ChatStream) -> int:
    """For a stream that ended well."""
    chunks = len(stream.times)
    if chunks < 2 or not stream.output_tokens:
        return chunks - 1
    own_share = chunks / (chunks + stream.other_chunks)
    made = round(stream.output_tokens * own_share)
    reasoning = round((stream.reasoning_tokens or 0) * own_share)
    if reasoning and not stream.reasoning_chunks:
        made = made - reasoning if made - reasoning > 1 else chunks
    elif reasoning and (paced := _at_the_answers_pace(stream, made - reasoning, reasoning)):
        return paced
    return made - 1 if made <= chunks else _when_tokens_outnumber_chunks(stream, made)


def _at_the_answers_pace(stream: ChatStream, answer: int, reasoning: int) -> int | None:
    """The tokens that would fill the span, if the reasoning was streamed as a summary."""
    first = stream.reasoning_chunks
    if (answer_chunks := len(stream.times) - first) < 2 or answer < 2:
        return None
    per_chunk, times = answer / answer_chunks, stream.arrivals()
    if reasoning / first < _SUMMARY * per_chunk or times[-1] <= times[first]:
        return None
    return round(float((answer - per_chunk) * (times[-1] - times[0]) / (times[-1] - times[first])))


def _when_tokens_outnumber_chunks(stream: ChatStream, made: int) -> int:
    times, text = stream.times, stream.other_text + stream.content.raw
    words, first_words = len(_words(text)), len(_words(stream.first_text))
    least = min(max(len(times) - 1, words - first_words), made - 1)
    span_s = times[-1] - times[0]
    silence_s = max((stream.finished_at or 0) - times[-1], 0)
    if not text or span_s <= 0:
        return made - 1

    if made > _TOO_MANY_FOR_THE_TEXT * max(len(_shortest_tokens(text)), len(times)):
        pause_s = float(np.diff(stream.arrivals()).max())
        needed_s = (made - 1 - least) * (span_s - pause_s) / max(least - 1, 1)
        if not (pause_s > silence_s and pause_s >= _PAUSE_EXPLAINS * needed_s > 0):
            return least

    first = round(made * first_words / words)
    if first <= min(_LONG_TOKEN, _SMALL_SHARE * made):
        first = 1
    return max(round((made - max(first, 1)) * span_s / (span_s + silence_s)), least)
