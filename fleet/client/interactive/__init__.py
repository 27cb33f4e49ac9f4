"""The client's side of `exec`, `shell` and `forward`."""
