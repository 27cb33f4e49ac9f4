"""Every Redis key and channel. Users' text only ever comes last, so no two names can collide."""

from fleet.model.layout import Feed

SUBMIT_QUEUE = "fleet"
"""The Celery queue that takes these two tasks."""
SUBMIT_TASK, CANCEL_TASK = "fleet.submit", "fleet.cancel"
UNLOCK_TASK = "celery.chord_unlock"
"""On a backend that cannot count a chord's members, Celery sends this task to the queue of the chord's body."""
PRIORITY_STEPS = (0, 3, 6, 9)
"""Celery keeps a queue in Redis as one list for each of these priorities. The lowest is taken first."""

INTAKE = "fleet:intake"  # list: queue messages being turned into jobs
DEFERRED = "fleet:deferred"  # list: queue messages that are slow to accept, and are handled separately
EVENTS = "fleet:events"  # stream: the coordinator's inbox
UNREADABLE_EVENTS = "fleet:kept-events"  # list: events that wait for a coordinator that can read them
INVALID_EVENTS = "fleet:garbage"  # list: the latest inbox entries that were not valid events
LEADER = "fleet:leader"  # string with a lifetime: the lease
COORDINATORS = "fleet:coordinators"  # hash: identity -> host, version and when it was last heard
POSITION = "fleet:position"  # hash: the inbox's cursor, the number of commits, and the last server checked
CONFIG = "fleet:config"  # hash: the fleet's storage, node timeout and format version
IDENTITY = "fleet:identity"  # string: the id under which this fleet owns its storage
JOBS = "fleet:jobs"  # sorted set: unfinished and recent jobs, by time of submission
ARCHIVED = "fleet:retired"  # sorted set: finished jobs that are safe in storage, by time of archiving
LIVE = "fleet:live"  # set: unfinished jobs that the coordinator has taken in
ACTIVE = "fleet:active"  # set: jobs that are queued or running
RUNS = "fleet:runs"  # hash: a named run's storage -> the job that holds it
NODES = "fleet:nodes"  # hash: name -> record
MEMBERS = "fleet:members"  # hash: name -> the incarnation that is ready
CLOSURES = "fleet:closures"  # hash: node -> its latest drain, quarantine or opening, even if it has yet to join
UNSTORED_CLOSURES = "fleet:unstored-closures"  # set: "STAMP NODE" for each of those that storage lacks
POOLS = "fleet:pools"  # set: every pool that has had a node, or has been declared
PROJECTS = "fleet:projects"  # hash: pool/name -> terms
QUEUE_SUMMARIES = "fleet:outlooks"  # hash: pool -> a summary of its waiting jobs
HEARTBEATS = "fleet:beats"  # hash: incarnation -> count of heartbeats
PLANS = "fleet:plans"  # hash: token -> plan; a token that is absent is fenced off
UNARCHIVED = "fleet:unarchived"  # hash: job -> bytes written since it was last archived
UNCOMPACTED = "fleet:unbound"  # hash: feed/job -> bytes archived since its last compaction
REVOKED = "fleet:revoked"  # sorted set: ids that have been cancelled and have no finished job yet, by time
OUTBOX = "fleet:outbox"  # hash: finished job whose Celery task lacks its result -> whether the job is archived
REPLIES = "fleet:replies"  # hash: digest of a queue message that made no job -> what its Celery task is owed
USERS = "fleet:users"  # hash: name -> role, and the digest of the token
AUDIT = "fleet:audit"  # stream: the latest actions of named users and their jobs
WEBHOOKS = "fleet:webhooks"  # stream: finished jobs that have not been sent to the webhook yet


def queue_list(queue: str, step: int) -> str:
    return f"{queue}\x06\x16{step}" if step else queue


SUBMIT_LISTS = [queue_list(SUBMIT_QUEUE, step) for step in PRIORITY_STEPS]


def session(digest: str) -> str:
    """String with a lifetime: the user and the token that a browser signed in with."""
    return f"fleet:session:{digest}"


def autoscaler(pool: str) -> str:
    """String with a lifetime: the lease of the autoscaler that acts for this pool."""
    return f"fleet:autoscaler:{pool}"


def capacity(pool: str) -> str:
    """String with a lifetime: what that autoscaler can start, and what it is doing."""
    return f"fleet:capacity:{pool}"


def stop_request(step: str) -> str:
    """String with a lifetime: the nodes of this launch of `fleet up --slurm` are to drain and stop."""
    return f"fleet:stop:{step}"


def record(job_id: str) -> str:
    return f"fleet:record:{job_id}"


def checkpoints(job_id: str) -> str:
    return f"fleet:checkpoints:{job_id}"


def deletion_mark(checkpoint_id: str) -> str:
    """String with a lifetime: retention is deleting this checkpoint, so no new job may name it."""
    return f"fleet:condemned:{checkpoint_id}"


def feed(name: Feed, job_id: str) -> str:
    return f"fleet:{name}:{job_id}"


def cursors(job_id: str) -> str:
    """Hash: how far each feed has been archived, how far the job's callbacks have read, a sweep's last step,
    and the latest request of each kind that the coordinator has acted on.
    """
    return f"fleet:cursors:{job_id}"


def wake(job_id: str) -> str:
    """Pub/sub channel: the job's record or feeds have changed."""
    return f"fleet:wake:{job_id}"


def orders(incarnation: str) -> str:
    """Hash: the attempts that a node should run or stop, by token."""
    return f"fleet:orders:{incarnation}"


def orders_changed(incarnation: str) -> str:
    """List: a worker blocks on it, and wakes when its node's orders have changed."""
    return f"fleet:bell:{incarnation}"


def delivered(incarnation: str) -> str:
    """The number of the last batch of a node's writes that Redis has applied."""
    return f"fleet:delivered:{incarnation}"


def node_usage(node: str) -> str:
    """String with a lifetime: what the node's worker last measured of its CPUs, memory and GPUs."""
    return f"fleet:usage:{node}"


def attempt_stream(token: str) -> str:
    """Stream: messages between an attempt's nodes and its driver."""
    return f"fleet:board:{token}"


def tunnel(name: str, part: str) -> str:
    """With a lifetime: a tunnel's hash, and its two streams. The second colon hides a key from most Redis users."""
    return f"fleet::tunnel:{name}:{part}"
