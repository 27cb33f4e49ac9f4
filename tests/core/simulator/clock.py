"""Virtual time and seeded chance: the only sources of order in a simulation."""

import heapq
import itertools
import random


class Clock:
    def __init__(self, seed, turbulence):
        self.now = 0.0
        self.random = random.Random(seed)
        self.turbulence = turbulence
        """The chance that any one message is held up, lost or repeated."""
        self._timers = []
        self._order = itertools.count()

    def later(self, delay_s, action, *arguments):
        self.at(self.now + delay_s, action, *arguments)

    def at(self, when, action, *arguments):
        heapq.heappush(self._timers, (max(when, self.now), next(self._order), action, arguments))

    def run(self, until, done=lambda: False):
        while self._timers and self._timers[0][0] <= until and not done():
            self.now, _, action, arguments = heapq.heappop(self._timers)
            action(*arguments)

    def mishap(self):
        return self.random.random() < self.turbulence

    def latency(self):
        return self.random.uniform(0, 4 if self.mishap() else 0.05)
