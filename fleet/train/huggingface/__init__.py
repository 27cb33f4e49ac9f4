"""Integrations with Hugging Face's libraries. Accelerate needs none."""
