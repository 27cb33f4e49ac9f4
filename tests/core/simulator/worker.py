"""One incarnation of a node, as in `workers.node.agent` and `workers.node.redis_writer`."""

from dataclasses import replace

from fleet.model import codec, events, features, resources
from fleet.model.jobs import Plan
from fleet.model.nodes import NodeInfo
from tests.core.simulator.attempt import AttemptRun

_ANSWER_S = 3
_DRAIN_S = 20


class Worker:
    def __init__(self, world, name, incarnation, machine):
        self.world, self.name, self.incarnation = world, name, incarnation
        self._clock, self._redis = world.clock, world.redis
        amounts = resources.to_units({"CPU": machine.cpus, "GPU": machine.gpus})
        cards = [f"gpu{n}" for n in range(machine.gpus)]
        self._info = NodeInfo(name, incarnation, name, amounts, cards, pool=machine.pool)
        self.is_current = not machine.old
        self._info.features = list(features.ALL) if self.is_current else []
        self.attempts = {}
        self.alive = True
        self.frozen_until = self.cut_off_until = self.deaf_until = self.unmounted_until = self.full_until = 0.0
        self._stopping = self._abandoning = False
        self._finished = {}
        self._spool, self._sent = [], []
        self._joining = False
        self.later(0, self._beat)

    def later(self, delay_s, action, *arguments):
        """Nothing happens on a dead node, and on a frozen one it happens after the thaw."""
        self._clock.later(delay_s, self._do, action, arguments)

    def _do(self, action, arguments):
        if self.alive and self._clock.now < self.frozen_until:
            self._clock.at(self.frozen_until, self._do, action, arguments)
        elif self.alive:
            action(*arguments)

    def event(self, event):
        """Events arrive late, but in order. Those still in the spool die with the node."""
        if not self._spool:
            self.later(self._clock.latency(), self._deliver)
        self._spool.append(event)

    def replay(self, count):
        for event in self._sent[-count:]:
            self.world.tell(event)

    def kill(self):
        self.alive = False
        for attempt in self.attempts.values():
            attempt.die()

    def leave(self):
        if not self._stopping:
            self._stopping = True
            if self.attempts:
                self._info = replace(self._info, leaving=True)
                self._announce("its worker is stopping")
            self._drain(self._clock.now)

    def ail(self, ailment):
        self._info = replace(self._info, ailment=ailment)
        if not self._stopping:
            self._announce(self._info.problem)

    def _drain(self, began):
        waited_s = self._clock.now - began
        unanswered = waited_s > _ANSWER_S and not all(attempt.order.stop for attempt in self.attempts.values())
        if self.attempts and not unanswered and waited_s <= _DRAIN_S:
            self.later(0.25, self._drain, began)
            return
        self._abandoning = True
        for attempt in self.attempts.values():
            attempt.abandon()
        self.later(self._clock.random.uniform(0, 4) * bool(self.attempts), self._say_goodbye)

    def sync(self):
        if self._clock.now < self.cut_off_until:
            return
        redis = self._redis
        redis.beats[self.incarnation] = redis.beats.get(self.incarnation, 0) + 1
        orders = redis.orders.get(self.incarnation, {})
        for token in [token for token in self.attempts if token not in orders]:
            self._finished[token] = self.attempts[token].plan.attempt.generation
            self.attempts.pop(token).close()
        for token, order in orders.items():
            known = (
                self.attempts[token].plan.attempt.generation if token in self.attempts else self._finished.get(token)
            )
            if (known is None or order.generation > known) and token in redis.plans:
                plan = codec.decode(Plan, redis.plans[token])
                if token in self.attempts:
                    self.attempts[token].regroup(plan)
                else:
                    self.attempts[token] = AttemptRun(self, plan)
                if self._abandoning:
                    self.attempts[token].abandon()
            if token in self.attempts:
                self.attempts[token].obey(order)
        if redis.members.get(self.name) == self.incarnation:
            self._joining = False
        elif not self._stopping and not self._joining:
            self._joining = True
            self._announce(self._info.problem)
            self.later(30, setattr, self, "_joining", False)
        self._consume()

    def _consume(self):
        queue = self._redis.queues[self.name]
        if self._clock.now < self.deaf_until:
            if queue and not self._info.problem:
                self._announce("its Celery consumer is taking no tasks")
            for attempt in self.attempts.values() if self._info.problem else ():
                attempt.give_up_unclaimed()
            return
        if self._info.problem and not self._stopping:
            self._announce("")
        while queue:
            task = queue.pop(0)
            if task.token in self.attempts:
                self.attempts[task.token].claim(task.rank, task.generation)

    def _beat(self):
        self.sync()
        self.later(1, self._beat)

    def _announce(self, problem):
        self._info = replace(self._info, problem=problem)
        self.event(events.NodeJoined(self._info))

    def _deliver(self):
        if self._clock.now < self.cut_off_until:
            self.later(0.5, self._deliver)
            return
        count = self._clock.random.randint(1, len(self._spool)) if self._clock.mishap() else len(self._spool)
        batch, self._spool = self._spool[:count], self._spool[count:]
        self._sent += batch
        self.replay(count + 6 * self._clock.mishap())
        if self._spool:
            self.later(self._clock.latency(), self._deliver)

    def _say_goodbye(self):
        # The real worker has killed its ranks by now.
        for attempt in self.attempts.values():
            attempt.die()
        self.event(events.NodeGone(self.name, self.incarnation, "left", "its worker was stopped"))
        self.later(3, self.kill)
