"""The costs and limits of a simulated server."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Machine:
    """`cli.py` says what each field means."""

    step_ms: float = 7.8
    prefill_ms_per_token: float = 0.05
    decode_ms_per_sequence: float = 0.2
    context_ms_per_1k_tokens: float = 0.0
    attention_ms_per_million: float = 0.0
    overhead_ms: float = 0.0
    max_sequences: int = 32
    max_batch_tokens: int = 2048
    kv_cache_tokens: int = 262144

    def cost_ms(self, prompt_tokens: int, attention: float, answers: int, context: int) -> float:
        """One step's time. `attention` counts the pairs of a prompt token and an earlier one."""
        return (
            self.step_ms
            + self.prefill_ms_per_token * prompt_tokens
            + self.attention_ms_per_million * attention / 1e6
            + self.decode_ms_per_sequence * answers
            + self.context_ms_per_1k_tokens * context / 1e3
        )
