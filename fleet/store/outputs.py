"""Files that a job wrote in its working folder. Each attempt's nodes store theirs side by side."""

from pathlib import Path

from fleet.model import layout
from fleet.store.storage import Storage
from fleet.store.transfers import in_parallel
from fleet.system import files


def fetch(home: Storage, job_id: str, target: Path, held: str | None = None) -> int:
    """Merge them into `target`: for one path, the latest attempt wins, then its lowest node. Returns how many.

    `held` is the ATTEMPT.NODE whose folder `target` was. It has that one's files, and all earlier attempts'.
    """
    folder = layout.job(job_id, "outputs")
    newest: dict[str, tuple[int, str]] = {}
    for key in home.keys(folder):
        source, _, name = key.partition("/")
        attempt = int(source.partition(".")[0])
        if name not in newest or attempt > newest[name][0]:
            newest[name] = attempt, key
    since = int(held.partition(".")[0]) if held else 0
    wanted = [name for name, (attempt, key) in newest.items() if attempt >= since and key.partition("/")[0] != held]
    in_parallel(lambda name: home.get_file(f"{folder}/{newest[name][1]}", files.inside(target, name)), wanted)
    return len(wanted)
