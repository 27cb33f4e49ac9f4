"""Real servers and real fleets on free loopback ports, for tests, chaos runs and benchmarks."""

from tests.harness.cluster import Cluster, cli, script
from tests.harness.jobs import Gate, attempt, log_of, pids, reported, run, start
from tests.harness.processes import Process, gone, until
from tests.harness.servers import S3, Redis

__all__ = [
    "S3", "Cluster", "Gate", "Process", "Redis",
    "attempt", "cli", "gone", "log_of", "pids", "reported", "run", "script", "start", "until",
]  # fmt: skip
