"""An OpenAI-style server in the test's own process, whose answers the test writes."""

import json
import threading
import time
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

NATURAL_TOKENS = 150  # of an answer that has no limit


@dataclass
class Seen:
    at: float
    method: str
    path: str
    headers: dict
    data: bytes

    @property
    def json(self):
        return json.loads(self.data)

    @property
    def prompt(self):
        return self.json["messages"][-1]["content"]


class Scripted(BaseHTTPRequestHandler):
    """Override `answer`. Its default is a chat stream of the length that was asked for."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    models = ("m",)

    def answer(self, seen):
        self.chat(seen)

    def chat(self, seen, first_s=0.02, model=None):
        body = seen.json
        count, named = body.get("max_tokens") or NATURAL_TOKENS, {"model": model or body["model"]}
        words = sum(len(str(message["content"]).split()) for message in body["messages"])
        usage = {"prompt_tokens": words + 3, "completion_tokens": count}
        token = {"index": 0, "delta": {"content": " so"}}
        last = {
            "index": 0,
            "delta": {},
            "finish_reason": "length" if "max_tokens" in body else "stop",
        }
        events = [named | {"choices": [choice]} for choice in [*[token] * count, last]]
        self.events(
            [*map(json.dumps, [*events, {"choices": [], "usage": usage}]), "[DONE]"], first_s
        )

    def events(self, texts, first_s, gap_s=0.002):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for number, text in enumerate(texts):
            time.sleep(gap_s if number else first_s)
            data = f"data: {text}\n\n".encode()
            self.wfile.write(f"{len(data):x}\r\n".encode() + data + b"\r\n")
        self.wfile.write(b"0\r\n\r\n")

    def whole(self, value, status=200, **headers):
        data = json.dumps(value).encode()
        self.send_response(status)
        for name, text in {"Content_Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), text)
        self.end_headers()
        self.wfile.write(data)

    def error(self, status, message, **headers):
        self.whole({"error": {"message": message}}, status, **headers)

    def do_GET(self):
        if self.models is not None and self.path == "/v1/models":
            self.whole({"data": [{"id": name} for name in self.models]})
        else:
            self.error(404, "Not here.")

    def do_POST(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): text for name, text in self.headers.items()}
        self.server.seen.append(seen := Seen(time.time(), self.command, self.path, headers, data))
        self.answer(seen)

    do_PUT = do_POST

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, *_):
        """A client that leaves in mid-answer is no fault."""


@pytest.fixture
def scripted():
    """Starts one. It has `url`, and `seen`: every request but the GETs."""
    started = []

    def start(answer=None, **members):
        members |= {"answer": answer} if answer else {}
        server = _Server(("127.0.0.1", 0), type("Handler", (Scripted,), members))
        server.url, server.seen = f"http://127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        started.append(server)
        return server

    yield start
    for server in started:
        server.shutdown()
        server.server_close()
