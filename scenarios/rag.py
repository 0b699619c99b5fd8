"""Long prompts that start with the same text, as retrieval gives. Watch the cache hit rate.

locust -f scenarios/rag.py --input-tokens 4096 --shared-prefix 50%
"""

from loadtest.swarm import LlmUser


class Rag(LlmUser):
    defaults = {"input-tokens": 1536, "shared-prefix": "75%"}

    def visit(self) -> None:
        self.chat(self.prompt())
