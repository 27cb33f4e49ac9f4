"""Checkpoints as they are stored: their manifests, and finding the one to start from."""
