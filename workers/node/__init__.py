"""What a worker keeps for the whole node: its agent, hardware, health checks, caches and fork servers."""
