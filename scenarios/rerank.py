"""A short query and ten passages, scored by a reranking model.

locust -f scenarios/rerank.py --input-tokens 64-256 --rate 5,10,20
"""

from loadtest.swarm import RerankUser


class Rerank(RerankUser):
    defaults = {"input-tokens": 128}

    def visit(self) -> None:
        self.rerank(self.prompt(input_tokens=16), [self.prompt() for _ in range(10)])
