# Where Prometheus finds loadtest, on Linux or without Docker.
- targets: ["127.0.0.1:9464"]
