"""Vision-language chat: a prompt and pictures in one OpenAI message.

locust -f scenarios/vision_chat.py --images photos/ --images-per-request 2
"""

from loadtest.swarm import LlmUser


class VisionChat(LlmUser):
    defaults = {"images-per-request": 1, "input-tokens": 64}

    def visit(self) -> None:
        self.chat(self.prompt(), images=self.images())
