"""One coordinator's term, as in `fleet.coordinator`: take events, decide, commit, and only then send."""

from dataclasses import replace

from fleet.core import decide
from fleet.model import codec, commands, events, rank_files
from fleet.model.checkpoints import Clashes

NODE_TIMEOUT_S = 5


class Leader:
    def __init__(self, world):
        self._world, self._clock, self._redis = world, world.clock, world.redis
        self.state = world.redis.load()
        self.leading = True
        self.alive = True
        """A deposed leader's process lives on, and so do its requests to storage."""
        self.doom = None
        """Where to crash, at the next step that has something to send, and for how long."""
        self._silence = {}
        self._wake_at = None
        self._deleting_until = 0.0

    def start(self):
        self._step([events.TookOver()], taken=0, drained=False)
        self._clock.later(1, self._listen)

    def wake(self):
        self._wake(self._clock.now + self._clock.random.uniform(0, 0.02))

    def _wake(self, when):
        if self._wake_at is None or when < self._wake_at:
            self._wake_at = when
            self._clock.at(when, self._woken, when)

    def _woken(self, when):
        if self.leading and self._wake_at == when:
            self._wake_at = None
            self._take([])

    def _listen(self):
        if not self.leading:
            return
        gone = []
        for name, node in self.state.nodes.items():
            incarnation = node.info.incarnation
            beat = self._redis.beats.get(incarnation)
            last, silence = self._silence.pop(incarnation, (-1, 0))
            if node.state == "ready":
                self._silence[incarnation] = beat, (silence := silence + 1 if beat == last else 0)
                if silence >= NODE_TIMEOUT_S:
                    gone.append(events.NodeGone(name, incarnation, "lost", "no heartbeat"))
        if gone:
            self._take(gone)
        self._clock.later(1, self._listen)

    def _take(self, batch):
        inbox = self._redis.inbox
        entries = inbox[: self._clock.random.randint(1, 3)] if self._clock.mishap() else inbox
        self._step([*batch, *map(codec.decode_event, entries)], len(entries), drained=len(entries) == len(inbox))

    def _step(self, batch, taken, drained):
        decision = commands.Decision(self._clock.now, f"{self._clock.random.getrandbits(64):x}")
        batch = [*batch, *self._already_ended(batch)]
        for event in (*batch, events.Tick(drained)):
            decide(self.state, event, decision)
        if any(isinstance(write, commands.MarkForDeletion) for write in decision.writes):
            self._world.race()
        crash, down_s = self.doom if self.doom and decision.sends else (None, 0)
        if crash != "crash before commit" and (batch or decision.jobs or decision.pool_summaries):
            self._world.wake_workers(self._redis.commit(decision, taken))
            self._world.audit.step(batch, decision, self.state)
        if crash:
            self.alive = False
            self._world.replace_leader(down_s)
            return
        for command in decision.sends:
            self._send(command)
        if self._redis.inbox or self.state.replan:
            self.wake()
        elif self.state.due:
            self._wake(max(self._clock.now, min(self.state.due.values())))

    def _already_ended(self, batch):
        jobs = [event.job for event in batch if isinstance(event, events.Submitted)]
        ended = self._world.audit.finished
        return [
            events.DependencyEnded(j.id, other, ended[other].state)
            for j in jobs
            for other in j.awaiting
            if other in ended
        ]

    def _send(self, command):
        clock = self._clock
        if isinstance(command, commands.StartRank):
            for _ in range(clock.random.choice((0, 2, 3)) if clock.mishap() else 1):
                clock.later(clock.latency(), self._world.enqueue, command)
        else:
            at = clock.now + self._world.storage.latency()
            if not isinstance(command, commands.WriteManifest | commands.CompareNames):  # Deletions are done in order.
                at = self._deleting_until = max(at, self._deleting_until + 0.001)
            # A crash takes the answer with it, and the request too unless that had already left.
            clock.at(at, self._store, command, clock.now + clock.random.random())

    def _store(self, command, left_by):
        if not self.alive and self._clock.now > left_by:
            return
        act = {
            commands.WriteManifest: self._publish,
            commands.DeleteCheckpoint: self._discard,
            commands.CompareNames: self._compare,
        }.get(type(command), self._strays)
        answer = act(command, self._world.storage.error())
        if self.alive:
            self._world.tell(answer)

    def _compare(self, command, error):
        lists = self._world.storage.lists[command.checkpoint_id]
        names = {rank: inline or lists.get((rank, "names")) for rank, inline in command.names.items()}
        if error or None in names.values():
            clashes = Clashes(command.blank.index)
        else:
            clashes = replace(command.blank, owners=rank_files.lowest_owners(names))
        return events.NamesCompared(command.job_id, command.checkpoint_id, clashes)

    def _publish(self, command, error):
        world = self._world
        if error or not self.leading:
            world.audit.may_linger.add(command.manifest.id)
        if (manifest := world.storage.complete(command)) is None:
            error = error or (None if command.manifest.id in world.storage.manifests else "a list is missing")
        elif not error or self._clock.mishap():
            world.storage.publish(manifest)
        return events.ManifestWritten(command.job_id, command.manifest.id, error)

    def _discard(self, command, error):
        world, checkpoint_id = self._world, command.checkpoint_id
        bad = next((each for each in command.successors if not world.storage.looks_whole(each)), None)
        if intact := bool(command.successors and (error or bad or checkpoint_id in command.successors)):
            world.audit.checkpoints.spared.add(command.job_id)
        if intact or error:
            world.audit.may_linger.add(checkpoint_id)
            return events.DeletionEnded(
                command.job_id, checkpoint_id, error or "damaged", intact, None if error else bad
            )
        world.audit.checkpoints.deleting(command.job_id, checkpoint_id)
        world.storage.discard(checkpoint_id)
        return events.DeletionEnded(command.job_id, checkpoint_id)

    def _strays(self, command, error):
        storage = self._world.storage
        prefixes = tuple(f"{command.job_id}.{attempt}." for attempt in command.attempts)
        for name in [] if error else list(storage.files):
            if name.startswith(prefixes) and name not in command.keep and name not in storage.manifests:
                self._world.audit.checkpoints.deleting(command.job_id, name)
                storage.discard(name)
        return events.DeletionEnded(command.job_id, command.ID, error)
