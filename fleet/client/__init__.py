"""Submitting jobs and following them, and the local fleet."""
