"""What a chat reply adds to its request's record, beyond the times of its chunks."""

from loadtest.runs.records import Request
from servers.protocols.openai import ChatStream
from servers.protocols.timed_tokens import timed_tokens


def count_output(record: Request, reply: ChatStream) -> None:
    """Called for a reply with no fault, once the record has its times and its input tokens."""
    chunks = len(reply.times)
    record.output_tokens = tokens = reply.output_tokens or chunks + reply.other_chunks
    record.estimated |= reply.output_tokens is None or reply.output_estimated
    if chunks > 1 and (timed := timed_tokens(reply)) != tokens - 1:
        record.timed_tokens = timed
    # Where the usage does not name its reasoning, the chunks give its share.
    streamed_reasoning = round(tokens * reply.reasoning_chunks / chunks)
    record.reasoning_tokens = reply.reasoning_tokens or streamed_reasoning or None
    record.unanswered = reply.unanswered
    if (answer_at := reply.answer_at) is not None and record.ttft_ms is not None:
        record.answer_ms = round(record.ttft_ms + max(answer_at - reply.times[0], 0) * 1000, 3)
