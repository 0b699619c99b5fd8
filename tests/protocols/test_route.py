import pytest

from servers.protocols.route import RouteReply


def play(kind, *pieces, status=200):
    """Piece i arrives at time i + 1."""
    reply = RouteReply()
    head = f"HTTP/1.1 {status} X\r\ncontent-type: {kind}\r\ntransfer-encoding: chunked\r\n\r\n"
    reply.feed(head.encode(), 0)
    for at, piece in enumerate([*pieces, b""], 1):
        reply.feed(b"%x\r\n%s\r\n" % (len(piece), piece), at)
    return reply


@pytest.mark.parametrize(
    ("kind", "pieces", "times"),
    [
        ("application/json", [b'{"a":\n', b"1}\n"], []),
        ("application/x-ndjson", [b'{"a"', b":1}\n\n", b'{"a":2}\n{}\n{"a":3}'], [2, 3, 4]),
        (
            "text/event-stream; charset=utf-8",
            [b": hi\n\n", b"event: ping\ndata: 1\n\n", b"data: a\ndata: b\n\n", b"data: c\n\n"],
            [3, 4],
        ),
    ],
)
def test_the_body_is_kept_and_only_events_are_timed(kind, pieces, times):
    reply = play(kind, *pieces)
    assert (reply.fault, reply.body, list(reply.times)) == (None, b"".join(pieces), times)


def test_a_status_or_an_error_event_fails_with_the_servers_message():
    assert play("application/json", b'{"detail": "no"}', status=422).fault == ("http_422", "no")
    assert play("text/event-stream", b"event: error\ndata: no\n\n").fault == ("stream_error", "no")


def test_the_reply_to_head_ends_with_its_headers():
    reply = RouteReply("HEAD")
    reply.feed(b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\n\r\n", 1)
    assert reply.settled and not reply.fault
