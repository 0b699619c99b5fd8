"""Load-test an inference server: capacity within latency limits, replicas and cost."""
