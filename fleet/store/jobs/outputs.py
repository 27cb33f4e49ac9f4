"""Files that a job wrote in its working folder. Each attempt's nodes store their changes side by side."""

import contextlib
import itertools
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from fleet.model import layout
from fleet.store.checkpoints.folder_details import Details
from fleet.store.objects.storage import Storage
from fleet.store.objects.transfers import in_parallel
from fleet.system import files


class Source(NamedTuple):
    attempt: int
    node_rank: int

    @classmethod
    def parse(cls, text: str) -> "Source":
        return cls(*map(int, text.split(".")[:2]))


def details_key(job_id: str, source: Source) -> str:
    return f"{layout.output_details(job_id)}/{layout.outputs(job_id, *source).rpartition('/')[2]}.json"


def read_details(home: Storage, job_id: str, attempt: int | None = None) -> dict[Source, Details]:
    sources = [Source.parse(name) for name in home.keys(layout.output_details(job_id))]
    sources = [source for source in sources if attempt in (None, source.attempt)]
    details = in_parallel(lambda source: Details.parse(home.get(details_key(job_id, source))), sources)
    return dict(zip(sources, details, strict=True))


class Outputs:
    """A job's output files, as they stand after every attempt's changes have been applied in order."""

    def __init__(self, home: Storage, job_id: str) -> None:
        self._home, self._job_id = home, job_id
        self._details = defaultdict(Details, read_details(home, job_id))
        self._writers: dict[str, list[Source]] = {}
        """For each file or link, the nodes of the last attempt that wrote it, lowest first."""
        self._folders: set[str] = set()
        self._deleted: set[str] = set()
        stored = defaultdict(list)
        own_names = {key: name for details in self._details.values() for name, key in details.stored_as.items()}
        for key in home.keys(layout.job(job_id, "outputs")):
            source, _, name = key.partition("/")
            stored[Source.parse(source)].append(own_names.get(name, name))
        for _, group in itertools.groupby(sorted({*stored, *self._details}), lambda source: source.attempt):
            self._replay({source: [*stored[source], *self._details[source].links] for source in group})

    def restore(self, folder: Path, node_rank: int, held: Source | None = None) -> None:
        """Put the outputs in a restarted job's working folder.

        `folder` holds the job's code. If it was reused from an earlier attempt, `held` says whose files it already has.
        """
        for name in sorted(self._deleted, reverse=True):
            with contextlib.suppress(OSError):
                path = files.inside(folder, name)
                path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()
        chosen = {}
        for name, writers in self._writers.items():
            if held is None or (writers[0].attempt >= held.attempt and held not in writers):
                chosen[name] = next((each for each in writers if each.node_rank == node_rank), writers[0])
        self._fetch(chosen, folder, self._folders)

    def download(self, folder: Path) -> list[Path]:
        """Where nodes wrote different contents to one path, node N's go to FOLDER.nodeN. Returns the folders made."""
        chosen: dict[Path, dict[str, Source]] = defaultdict(dict)
        for name, (first, *others) in self._writers.items():
            chosen[folder][name] = first
            for other in others:
                if differs(name, self._details[first], self._details[other]):
                    chosen[folder.with_name(f"{folder.name}.node{other.node_rank}")][name] = other
        for target, sources in chosen.items():
            self._fetch(sources, target, self._folders if target == folder else set())
        return sorted(chosen)

    def top_level(self) -> set[str]:
        return {name.partition("/")[0] for name in (*self._writers, *self._folders)}

    def urls(self) -> dict[str, str]:
        """Where each file is stored, the shallowest first. Of a file that several nodes wrote, the lowest's copy."""
        found = {}
        for name in sorted(self._writers, key=lambda name: (name.count("/"), name)):
            source = self._writers[name][0]
            details = self._details[source]
            if name in details.hard_links or name not in details.links:
                found[name] = layout.join(self._home.url, self._key(source, name))
        return found

    def _key(self, source: Source, name: str) -> str:
        details = self._details[source]
        first = details.hard_links.get(name, name)
        return f"{layout.outputs(self._job_id, *source)}/{details.stored_as.get(first, first)}"

    def _replay(self, written: dict[Source, list[str]]) -> None:
        """Apply one attempt's changes. A file that one node wrote is kept even if another node deleted it."""
        for name in (name for source in written for name in self._details[source].deleted):
            self._writers.pop(name, None)
            self._folders.discard(name)
            self._deleted.add(name)
        writers = defaultdict(list)
        for source, names in written.items():
            self._folders.update(self._details[source].folders)
            for name in names:
                writers[name].append(source)
        self._writers |= writers

    def _fetch(self, chosen: dict[str, Source], folder: Path, folders: set[str]) -> None:
        merged, wanted = Details(folders=sorted(folders)), dict[str, str]()
        for source in sorted(self._details):
            merged.times |= {name: at for name, at in self._details[source].times.items() if name in folders}
        for source, details in self._details.items():
            merged.executables += [name for name in details.executables if chosen.get(name) == source]
        for name, source in chosen.items():
            details = self._details[source]
            if name in details.times:
                merged.times[name] = details.times[name]
            if name in details.links and name not in details.hard_links:
                merged.links[name] = details.links[name]
                continue
            if (first := wanted.setdefault(self._key(source, name), name)) != name:
                merged.add_hard_link(name, first)
        for above in {folder / above for name in wanted.values() for above in Path(name).parents[:-1]}:
            if above.is_symlink():  # An earlier download left this link, which may point outside the folder.
                above.unlink()
        in_parallel(lambda key: self._home.get_file(key, files.inside(folder, wanted[key])), list(wanted))
        merged.apply(folder)


def differs(name: str, one: Details, other: Details) -> bool:
    """Whether two nodes that both wrote `name` may have written different things."""
    if name in one.digests and name in other.digests:
        return one.digests[name] != other.digests[name]
    return name not in one.links or one.links[name] != other.links.get(name)
