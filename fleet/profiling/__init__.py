"""Analysing the samples that workers take of a job's ranks."""
