"""One prompt, one streamed answer.

locust -f scenarios/chat.py --host http://127.0.0.1:8000 --concurrency 1,4,16
"""

from loadtest.swarm import LlmUser


class Chat(LlmUser):
    def visit(self) -> None:
        self.chat(self.prompt())
