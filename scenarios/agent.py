"""An agent: the model calls a tool, gets its result, and then answers. Judge the whole visit.

locust -f scenarios/agent.py --rate 1,2,4 --slo 'visit_p95<5s'
"""

from typing import Any

from loadtest.swarm import LlmUser

ORDER = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}
TOOL = {"name": "order_status", "description": "Where an order is.", "parameters": ORDER}
TOOLS = [{"type": "function", "function": TOOL}]


class Agent(LlmUser):
    def visit(self) -> None:
        history: list[dict[str, Any]] = []
        must_call = {"tools": TOOLS, "tool_choice": "required"}
        asked = self.chat(self.prompt(), history=history, body=must_call, labels={"step": "call"})
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": "It left Pune today."}
            for call in asked.tool_calls
        ]
        if results:
            must_answer = {"tools": TOOLS, "tool_choice": "none"}
            self.chat(results, history=history, body=must_answer, labels={"step": "answer"})
