"""What a chat reply adds to its record beyond its times, and whether it is an answer."""

from loadtest.config.lengths import falls_short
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


def fault_of(record: Request, reply: ChatStream) -> tuple[str, str] | None:
    """Why nobody could use an answer that was left to end by itself."""
    at_its_limit = reply.finish_reason == "length"
    cure = " It ran to its limit on tokens, so raise that." * at_its_limit
    if record.valid is False:
        return "invalid", f"The answer does not fit the schema or tool that was asked for.{cure}"
    if record.reasoning_tokens and reply.unanswered:
        return "empty", f"The reply is all reasoning, with no answer.{cure}"
    if not (reply.tool_calls or reply.text.strip()):
        return "empty", f"The answer is blank.{cure}"
    return None


def cut_by_the_server(
    record: Request, reply: ChatStream, limit: int | None
) -> tuple[str, str] | None:
    """It stopped at a limit of its own, or at the end of its context."""
    tokens = record.output_tokens or 0
    short = limit is None or (not record.estimated and falls_short(tokens, limit))
    if reply.finish_reason != "length" or not short:
        return None
    return "cut", (
        f"The server cut the answer at {tokens:,} tokens. Raise its context or its own limit, or "
        "give --output-tokens if your application sets one."
    )
