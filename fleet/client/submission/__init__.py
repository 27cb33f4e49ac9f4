"""Checking a job, packing its code and submitting it."""
