"""Takes a job through live recovery by hand."""

from dataclasses import replace

from fleet.model import events
from fleet.model.failures import Failure


def start(core, **spec):
    """A running job whose ranks can be replaced. By default it has three, and may fail for ever."""
    job = core.submit(**{"workers": 3, "placement": "SPREAD", "max_failures": -1, **spec})
    ids, ranks = (job.id, job.attempt.token), range(len(job.attempt.ranks))
    core.tell(*(events.RankClaimed(*ids, rank, 100 + rank) for rank in ranks), events.RecoveryOffered(*ids, 0))
    return job


def raises(core, job, rank, message="boom"):
    failure = Failure("process", "ValueError", message, "a traceback", rank, job.attempt.ranks[rank].node, pickled="x")
    core.rank(job, events.RankFailed, rank, failure)


def crash(core, job, rank, message="boom"):
    raises(core, job, rank, message)
    core.exit(job, rank, code=1)


def unfit(core, job, *ranks):
    """These ranks' node is alive, and cannot run them."""
    node = job.attempt.ranks[ranks[0]].node
    for rank in ranks:
        core.rank(job, events.RankFailed, rank, Failure("node", "NodeUnfit", f"node {node} is unfit", node=node))
    core.exit(job, *ranks, code=1)


def exit_on_a_bad_card(core, job, rank):
    """The worker checks the failed rank's card, withholds it, and only then reports the exit."""
    info = core.state.nodes[job.attempt.ranks[rank].node].info
    card = info.gpus[job.attempt.ranks[rank].gpus[0]]
    core.tell(events.NodeJoined(replace(info, withheld_gpus=info.withheld_gpus | {card: "quarantined"})))
    core.rank(job, events.RankFailed, rank, Failure("node", "NodeUnfit", f"GPU {card} has a fault", node=info.name))
    core.exit(job, rank, code=1)


def claim(core, job):
    for rank in job.attempt.recovery.joining:
        core.rank(job, events.RankClaimed, rank, 200 + rank)


def recover(core, job, step=None):
    """The replacements start and get their state, by default at a later step than the last time."""
    claim(core, job)
    for rank in list(job.attempt.recovery.joining):
        core.rank(job, events.RankRecovered, rank, 10 * job.attempt.generation if step is None else step)


def why_not(core, job):
    """The reason why the attempt restarts."""
    (line,) = [line for line in core.notes(job).splitlines() if "cannot go on by replacing ranks: " in line]
    return line.partition("ranks: ")[2]
