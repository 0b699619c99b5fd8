"""Whether a language model fits a GPU under vLLM, from its config and its weights' headers."""
