"""Connections to Redis, its keys, and the state that only Redis holds."""
