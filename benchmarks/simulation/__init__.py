"""A large fleet on a virtual clock: its jobs, the real core, and a plain queue to compare it with."""
