"""Redis, as `fleet.store.redis.leader_state` uses it. Everything in it has been through the real codec."""

from collections import defaultdict

from fleet.model import codec, commands, events
from fleet.model.checkpoints import CommittedCheckpoint
from fleet.model.jobs import Job
from fleet.model.nodes import Node
from fleet.model.state import Project, State


class Redis:
    def __init__(self):
        self.inbox = []
        self.records = {}
        self.live = set()
        self.checkpoints = defaultdict(dict)
        self.condemned = set()
        self.nodes = {}
        self.projects = {}
        self.members = {}
        self.beats = {}
        self.plans = {}
        self.orders = defaultdict(dict)
        self.queues = defaultdict(list)

    def load(self):
        state = State()
        for name in sorted(self.nodes):
            state.nodes[name] = codec.decode(Node, self.nodes[name])
        state.projects = {key: codec.decode(Project, data) for key, data in self.projects.items()}
        for job_id in sorted(self.live):
            job = state.jobs[job_id] = self.job(job_id)
            stored = (codec.decode(CommittedCheckpoint, data) for data in self.checkpoints[job_id].values())
            job.checkpoints = sorted(stored, key=lambda checkpoint: checkpoint.number)
            state.sequence = max(state.sequence, job.sequence)
        return state

    def job(self, job_id):
        return codec.decode(Job, self.records[job_id])

    def commit(self, decision, taken):
        """Returns the incarnations of the workers to wake."""
        del self.inbox[:taken]
        for write in decision.writes:
            self._apply(write)
        for name, node in decision.nodes.items():
            self.nodes[name], self.members[name] = codec.encode(node), node.info.incarnation
            if node.state != "ready":
                del self.members[name]
            if node.state == "left":
                del self.nodes[name]
        self.projects |= {project.key: codec.encode(project) for project in decision.projects}
        for job in decision.jobs.values():
            self.records[job.id] = codec.encode_record(job)
            (self.live.add if job.finished_at is None else self.live.discard)(job.id)
        return {write.incarnation for write in decision.writes if isinstance(write, commands.SetOrder)}

    def _apply(self, write):
        match write:
            case commands.OpenAttempt(plan) | commands.UpdatePlan(plan):
                self.plans[plan.attempt.token] = codec.encode_plan(plan)
            case commands.CloseAttempt(token):
                self.plans.pop(token, None)
            case commands.SetOrder(incarnation, token, None):
                self.orders[incarnation].pop(token, None)
            case commands.SetOrder(incarnation, token, order):
                self.orders[incarnation][token] = order
            case commands.ClearOrders(incarnation):
                self.orders.pop(incarnation, None)
                self.beats.pop(incarnation, None)
            case commands.MarkForDeletion(job_id, checkpoint_ids, mark):
                self.condemned.update(checkpoint_ids)
                self.inbox.append(codec.encode_event(events.MarkedForDeletion(job_id, mark)))
            case commands.ClearDeletionMark(checkpoint_id, False):
                self.condemned.discard(checkpoint_id)
            case commands.RememberCheckpoint(job_id, checkpoint):
                self.checkpoints[job_id][checkpoint.id] = codec.encode(checkpoint)
            case commands.ForgetCheckpoint(job_id, checkpoint_id):
                self.checkpoints[job_id].pop(checkpoint_id, None)
