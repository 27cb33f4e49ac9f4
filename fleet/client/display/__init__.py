"""Showing a running job or sweep on a terminal."""
