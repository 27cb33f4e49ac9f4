"""Keeps `memory.oom.group` off in each cgroup that holds a `fleet worker`, so that an OOM kill ends only one process.

    python single_process_oom.py CGROUP_ROOT

It goes on looking, since a container that restarts gets a new cgroup.
"""

import contextlib
import os
import sys
import time
from pathlib import Path

_EVERY_S = 2


def is_worker(pid: str) -> bool:
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        words = [os.path.basename(word) for word in Path("/proc", pid, "cmdline").read_bytes().split(b"\0")]
        return [b"fleet", b"worker"] in (words[:2], words[1:3])  # The interpreter may come first.
    return False


def ungroup(root: str) -> None:
    for folder, _, _ in os.walk(root):
        setting = Path(folder, "memory.oom.group")
        try:
            grouped = setting.read_text().strip() == "1"
            members = Path(folder, "cgroup.procs").read_text().split() if grouped else []
        except OSError:  # The cgroup has no memory controller, or has just been removed.
            continue
        if any(map(is_worker, members)):
            setting.write_text("0")
            print(f"turned off {setting}", flush=True)


if __name__ == "__main__":
    while True:
        ungroup(sys.argv[1])
        time.sleep(_EVERY_S)
