"""Ranks' logs, profiles and traces, and the worker's own metrics."""
