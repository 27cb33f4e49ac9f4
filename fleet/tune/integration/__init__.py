"""Callbacks by which other libraries report to a sweep."""
