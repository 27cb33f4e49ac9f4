"""This node's part of one attempt: preparing it, and starting, watching and stopping its ranks."""
