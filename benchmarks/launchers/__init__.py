"""The ways to run a workload on two ranks."""
