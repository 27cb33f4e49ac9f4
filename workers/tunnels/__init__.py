"""The node's side of `exec`, `shell` and `forward`."""
