"""Code that runs in a fork server, a rank or a driver. It imports nothing from the rest of `workers`."""
