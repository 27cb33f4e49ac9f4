"""Determined's writer for TensorBoard."""
