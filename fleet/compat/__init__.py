"""Other systems' import paths, as thin faces over Fleet. `python -m fleet.compat SCRIPT` runs a program with them."""
