# Where Prometheus finds loadtest from inside Docker Desktop.
- targets: ["host.docker.internal:9464"]
