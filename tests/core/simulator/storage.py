"""The bucket. A request takes effect at the moment it is answered, which may be long after it was made."""

from collections import defaultdict


class Storage:
    def __init__(self, clock):
        self._clock = clock
        self.manifests = {}
        self.files = defaultdict(set)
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

    def publish(self, manifest):
        self.manifests[manifest.id] = manifest

    def discard(self, checkpoint_id):
        self.manifests.pop(checkpoint_id, None)
        self.files.pop(checkpoint_id, None)

    def looks_whole(self, checkpoint_id):
        """Whether a listing shows all of the checkpoint's files."""
        manifest = self.manifests.get(checkpoint_id)
        return bool(manifest) and {file.key for file in manifest.files} <= self.files[checkpoint_id]

    def is_intact(self, checkpoint_id):
        return self.looks_whole(checkpoint_id) and checkpoint_id not in self.damaged
