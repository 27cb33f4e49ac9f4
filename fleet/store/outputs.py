"""Files that a job wrote in its working folder. Each attempt's nodes store theirs side by side."""

from pathlib import Path

from fleet.model import layout
from fleet.store.manifests import in_parallel
from fleet.store.storage import Storage
from fleet.system import files


def fetch(home: Storage, job_id: str, target: Path) -> int:
    """Merge them into `target`: for one path, the latest attempt wins, then its lowest node. Returns how many."""
    folder = layout.job(job_id, "outputs")
    newest: dict[str, tuple[int, str]] = {}
    for key in home.keys(folder):
        source, _, name = key.partition("/")
        attempt = int(source.partition(".")[0])
        if name not in newest or attempt > newest[name][0]:
            newest[name] = attempt, key
    in_parallel(lambda name: home.get_file(f"{folder}/{newest[name][1]}", files.inside(target, name)), newest)
    return len(newest)
