"""Several turns that carry the model's real answers, with a pause to think between them.

locust -f scenarios/conversation.py --turns 4 --think-time 2s --concurrency 8,32
"""

from typing import Any

from loadtest.swarm import LlmUser


class Conversation(LlmUser):
    defaults = {"turns": 4, "input-tokens": 96}

    def visit(self) -> None:
        history: list[dict[str, Any]] = []
        for turn in self.turns:
            if not self.chat(self.prompt(), history=history, labels={"turn": turn}).ok:
                return
            self.think()
