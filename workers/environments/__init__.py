"""The interpreters, virtual environments and unpacked code that jobs run with."""
