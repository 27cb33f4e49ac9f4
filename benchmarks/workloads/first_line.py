"""Says that it is running, and ends."""

from common import note

if __name__ == "__main__":
    note("running")
