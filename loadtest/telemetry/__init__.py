"""What the server is doing meanwhile: its memory, its GPUs and its own metrics."""
