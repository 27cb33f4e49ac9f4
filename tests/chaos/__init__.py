"""Seeded faults against a real fleet whose nodes are in separate network namespaces. Run by `make chaos`."""
