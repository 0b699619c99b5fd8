"""One text, one embedding.

locust -f scenarios/embeddings.py --input-tokens 64-256 --rate 20,40,80
"""

from loadtest.swarm import EmbeddingUser


class Embeddings(EmbeddingUser):
    defaults = {"input-tokens": 128}

    def visit(self) -> None:
        self.embed(self.prompt())
