"""Determined's experiment files, as the jobs and sweeps that they describe."""
