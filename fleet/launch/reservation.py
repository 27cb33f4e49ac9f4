"""The program of the job that `fleet shell` submits. It holds the job's resources until they have long been idle."""

import contextlib
import os
import sys
import time
from pathlib import Path

from fleet.model import limits, tunnels
from fleet.system import sigterms


def main() -> None:
    idle_s, used = float(sys.argv[1]), Path(os.environ[sigterms.FOLDER_VARIABLE], tunnels.USED_FILE)
    used_at, seen = time.monotonic(), None
    while time.monotonic() - used_at < (idle_s if seen else max(idle_s, limits.TUNNEL_SILENT_S)):  # Time to enter.
        time.sleep(min(idle_s / 10, 5))
        with contextlib.suppress(FileNotFoundError):
            if (changed := used.stat().st_mtime_ns) != seen:
                used_at, seen = time.monotonic(), changed
    print(f"nothing has been done here for {idle_s:g} s, so the job's resources are freed")


if __name__ == "__main__":
    main()
