"""The bucket. A request takes effect at the moment it is answered, which may be long after it was made."""

from collections import defaultdict
from dataclasses import replace

from fleet.model import rank_files


class Storage:
    def __init__(self, clock):
        self._clock = clock
        self.manifests = {}
        self.files = defaultdict(set)
        self.lists = defaultdict(dict)
        """The lists that wait for each checkpoint's commit, by rank and kind."""
        self._writers = {}
        self.damaged = set()
        self.failing_until = 0.0
        self.slow_until = 0.0

    def latency(self):
        slow = self._clock.now < self.slow_until
        return self._clock.latency() + self._clock.random.uniform(0, 20 if slow else 0.3)

    def error(self):
        """What a request that ends now fails with, once its own retries are spent."""
        chance = 0.7 if self._clock.now < self.failing_until else self._clock.turbulence / 3
        return "503 Slow Down" if self._clock.random.random() < chance else None

    def write(self, checkpoint_id, key, writer):
        assert self._writers.setdefault((checkpoint_id, key), writer) == writer, "a key has two writers"
        self.files[checkpoint_id].add(key)

    def complete(self, command):
        """The command's manifest with all of its files, or None if a list has gone."""
        lists = self.lists[command.manifest.id]
        if any(part.listed and (part.rank, "files") not in lists for part in command.parts):
            return None
        parts = [replace(part, files=lists[part.rank, "files"]) if part.listed else part for part in command.parts]
        return replace(command.manifest, files=rank_files.union(parts)[0]) if parts else command.manifest

    def publish(self, manifest):
        for file in manifest.files:
            if file.key != (key := f"{manifest.folder}/{file.path}") and file.key in self.files[manifest.id]:
                self.write(manifest.id, key, f"the commit, from {file.key}")
        self.manifests[manifest.id] = manifest
        self.lists.pop(manifest.id, None)

    def discard(self, checkpoint_id):
        self.manifests.pop(checkpoint_id, None)
        self.files.pop(checkpoint_id, None)
        self.lists.pop(checkpoint_id, None)

    def looks_whole(self, checkpoint_id):
        """Whether a listing shows all of the checkpoint's files."""
        manifest = self.manifests.get(checkpoint_id)
        return bool(manifest) and {file.key for file in manifest.files} <= self.files[checkpoint_id]

    def is_intact(self, checkpoint_id):
        return self.looks_whole(checkpoint_id) and checkpoint_id not in self.damaged
