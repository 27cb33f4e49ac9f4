"""The coordinator's Prometheus metrics and health checks."""
