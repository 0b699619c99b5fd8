"""A short query and ten passages, or a row's own, scored by a reranking model.

locust -f scenarios/rerank.py --input-tokens 64-256 --rate 5,10,20
"""

from loadtest.swarm import RerankUser


class Rerank(RerankUser):
    defaults = {"input-tokens": 128}

    def visit(self) -> None:
        query = self.prompt(input_tokens=16)
        self.rerank(query, query.documents or [self.prompt() for _ in range(10)])
