"""Kinds of user on one server, with figures for each. A weight is a share of the visits.

locust -f scenarios/mix.py --rate 2,4,8
"""

from loadtest.swarm import LlmUser


class Question(LlmUser):
    weight = 3

    def visit(self) -> None:
        self.chat(self.prompt(input_tokens="64-192", output_tokens="lognormal:64:32"))


class Summary(LlmUser):
    weight = 1

    def visit(self) -> None:
        self.chat(self.prompt(input_tokens="1000-1500", output_tokens=160))
