"""What a chat reply adds to its request's record, beyond the times."""

from loadtest.runs.records import Request
from servers.protocols.openai import ChatStream


def count_output(record: Request, reply: ChatStream) -> None:
    """Called for a reply with no fault, once the record has its times and its input tokens."""
    record.output_tokens = reply.output_tokens or len(reply.times)
    record.estimated |= reply.output_tokens is None
