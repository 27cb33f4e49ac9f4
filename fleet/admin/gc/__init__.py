"""Deleting finished jobs and their checkpoints, for `fleet gc` and `fleet rm`."""
