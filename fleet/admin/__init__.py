"""Operators' tools: `fleet doctor`, `fleet gc`, `fleet rm` and `fleet recover`."""
