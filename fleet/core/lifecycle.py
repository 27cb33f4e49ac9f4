"""Moves a job through its life: starts its attempts and its driver, stops them, and retries or ends the job."""

from collections import Counter
from dataclasses import replace

from fleet.core import (
    attempts,
    changes,
    checkpoints,
    child_jobs,
    dependencies,
    index,
    late_scores,
    lineage,
    memory_snapshots,
    quarantine,
    recovered_commits,
    relocation,
    replacements,
    retention,
    snapshot_commits,
    stalls,
    sweeps,
    wording,
)
from fleet.core.scheduler import graceful_stop
from fleet.core.scheduler.node_needs import NodeNeeds
from fleet.model import features, layout, limits
from fleet.model.attempts import Attempt, Rank, RankStatus
from fleet.model.commands import Decision
from fleet.model.failures import OLDER_PEERS, STORAGE_AWAY, Failure
from fleet.model.jobs import Job, Outcome
from fleet.model.recovery import LOST_PART
from fleet.model.result_rows import AttemptEnded, AttemptStarted, SweepPaused
from fleet.model.spec import DEFAULT
from fleet.model.state import State

_QUICK_FAILURE_S = 60.0
_MAX_BACKOFF_S = 30.0
_FORGET_VICTIMS_AFTER_S = 600.0
_UNCHECKED = "Redis has restarted or failed over, so the job is being checked against its storage"


def start(state: State, out: Decision, job: Job, ranks: list[Rank]) -> None:
    recovered_commits.adopt(out, job)
    snapshot = memory_snapshots.resume_point(job)
    resume_from = snapshot.point if snapshot else job.resume_point
    workers = len(ranks) - len(job.wanted.helpers)
    for rank in ranks[workers:]:
        rank.helper = True
    location = memory_snapshots.locate(state, job, snapshot) if snapshot else None
    attempt = attempts.begin(state, out, job, "gang", ranks, resume_from, location)
    attempt.waited_s, job.in_line_since = max(0.0, out.now - (job.in_line_since or out.now)), None
    attempts.shorten_history(job.attempts)
    earlier = job.attempts
    job.attempts = [*job.attempts, attempt][-limits.ATTEMPTS_KEPT :]
    job.state, job.reason, job.claim, job.holding_since = "running", "", None, None
    nodes = wording.listed(list(dict.fromkeys(rank.node for rank in ranks)))
    origin = f", resuming from checkpoint {resume_from.path}" if resume_from else ""
    origin = f", resuming in memory from {memory_snapshots.describe(snapshot)}" if snapshot else origin
    helpers = f" and {wording.count(len(job.wanted.helpers), 'helper')}" if job.wanted.helpers else ""
    most = f" (of up to {job.wanted.workers})" if workers < job.wanted.workers else ""
    size = wording.count(workers, "rank") + most + helpers
    changes.log(out, job, f"attempt {attempt.number}: {size} on {nodes}{origin}")
    counts = sorted(set(Counter(rank.node for rank in ranks[:workers]).values()), reverse=True)
    if len(counts) > 1 and job.wanted.gpus_per_worker:
        advice = "if your libraries need equal nodes, give workers_per_node"
        changes.log(out, job, f"its nodes have unequal numbers of ranks ({wording.listed(counts)}); {advice}")
    lineage.explain_start(out, job, attempt, earlier)
    placed = [rank.node for rank in ranks]
    changes.add_row(out, job, AttemptStarted(attempt.number, job.id, attempt.token, workers, placed, resume_from))
    changes.reindex(state, out, job)


def request(state: State, out: Decision, job: Job, action: str) -> None:
    state.replan = True  # The job may have a claim on nodes for its restart.
    if action == "cancel":
        if job.outcome:
            # Callbacks get to see the end of their job, unless the user will not wait for them.
            job.driver_done = True
            if job.driver:
                attempts.stop(state, out, job.driver, "cancel")
        conclude(job, "cancelled")
    elif job.outcome is None and job.paused != (action == "pause"):
        job.paused = action == "pause"
        job.not_before = 0.0
        changes.log(out, job, f"asked to {action}")
        if job.wanted.sweep:
            changes.add_row(out, job, SweepPaused(job.paused))


def prioritize(state: State, out: Decision, job: Job, priority: int) -> None:
    if priority != job.wanted.priority:
        changes.log(out, job, f"its priority is changed from {job.wanted.priority} to {priority}")
        job.spec, state.replan = job.wanted.model_copy(update={"priority": priority}), True
        job.displaced = {}
        changes.mark_dirty(state, out, job)


def conclude(job: Job, outcome: Outcome, error: Failure | None = None) -> None:
    if job.outcome is None or (job.outcome == "succeeded" and outcome == "failed"):
        job.outcome, job.error = outcome, error


def advance(state: State, out: Decision, job: Job) -> None:
    """Act on what events have recorded in the job, and set when it is next due."""
    out.jobs[job.id] = job
    dependencies.check_times(out, job)
    deadlines = [graceful_stop.check(state, out, job, attempt) for attempt in job.live]
    if job.driver:
        _advance_driver(state, out, job, job.driver)
    if job.attempt:
        _advance_gang(state, out, job, job.attempt)
    start_driver(state, out, job)
    busy = sweeps.propagate_to_trials(state, out, job) if job.wanted.sweep else job.attempt is not None
    if not busy and snapshot_commits.is_busy(state, out, job):
        job.reason, state.replan = snapshot_commits.REASON, True
    elif not busy:
        _advance_idle(state, out, job)
    memory_snapshots.update_orders(state, out, job)
    sweeps.report_state(state, out, job)
    job.in_line_since = (job.in_line_since or out.now) if job.in_line else None
    if (job.outcome or job.halted or job.not_before > out.now) and (job.claim or job.holding_since):
        job.claim, job.holding_since, state.replan = None, None, True
    index.of(state).sync(job, out.now)
    if job.finished_at is not None:
        retention.release(state, out, job)
        dependencies.notify_dependents(state, out, job)
        child_jobs.notify_parent(state, out, job)
    deadlines += [job.not_before, job.driver_not_before, *dependencies.deadlines(job), *snapshot_commits.deadlines(job)]
    for attempt in job.live:
        if any(rank.status is RankStatus.SENT for rank in attempt.ranks):
            if out.now >= attempt.resend_at:
                attempts.send_unclaimed(out, job, attempt)
            deadlines.append(attempt.resend_at)
        deadlines += [*checkpoints.deadlines(attempt), attempt.stall.name_at if attempt.stall else None]
    ahead = [deadline for deadline in deadlines if deadline is not None and deadline > out.now]
    if ahead and job.id in state.jobs:
        state.due[job.id] = min(ahead)
    else:
        state.due.pop(job.id, None)


def _advance_gang(state: State, out: Decision, job: Job, attempt: Attempt) -> None:
    stalls.diagnose(out, job, attempt)
    before = attempt.order.stop
    if is_replacing := replacements.keeps_running(state, out, job, attempt):
        pass
    elif attempt.failures:
        attempts.stop(state, out, attempt, "failure")
        if before is None:
            job.claim = graceful_stop.claim_own_nodes(attempt)
    elif job.outcome or all(rank.status.has_ended for rank in attempt.trainers):
        attempts.stop(state, out, attempt, "cancel")
    elif job.halted:
        attempts.stop(state, out, attempt, "pause")
    state.replan |= attempt.order.stop != before
    known_failures = len(attempt.failures) if is_replacing else 0
    checkpoints.commit_ready(state, out, job, attempt)
    if len(attempt.failures) > known_failures and attempt.order.stop is None:  # A node has turned out unable to store.
        attempts.stop(state, out, attempt, "failure")
        replacements.keeps_running(state, out, job, attempt)
        state.replan = True
    if not attempt.exited:
        stop = attempt.order.stop
        stalled = attempt.stall and attempt.stall.verdict
        job.reason = f"stopping its ranks after a {stop}" if stop else stalled or wording.describe_transfers(attempt)
        if attempt.recovery and attempt.recovery.joining and not stop:
            job.reason = f"replacing rank {wording.listed(attempt.recovery.joining)}"
        if attempt.yielded and stop == "pause":
            job.reason = f"saving and stopping: {attempt.yielded.text}"
    elif child_jobs.cancel_all(state, out, job):
        job.reason = child_jobs.REASON
    elif attempt.pending:
        job.reason = wording.describe_transfers(attempt) or "storing its last checkpoints"
    elif snapshot_commits.is_busy(state, out, job):
        job.reason = snapshot_commits.REASON
    else:
        attempts.close(state, out, job, attempt)
        job.reason, attempt.stall, attempt.transfers, state.replan = "", None, {}, True
        if attempt.succeeded:
            quarantine.record_success(state, out, job, attempt)
        elif attempt.failures:
            quarantine.record_failure(state, out, job, attempt, attempt.failures[0])
        preempted = attempt.yielded and attempt.yielded.cause == "preempted"
        if not preempted or out.now - attempt.started_at > _FORGET_VICTIMS_AFTER_S:
            job.displaced = {}
        _count_time(out, job, attempt)
        _retry_or_conclude(state, out, job, attempt)
        lineage.explain_end(out, job, attempt)
        late_scores.stop_waiting(out, job)
        retention.prune(state, out, job)
        failures = [replace(failure) for failure in attempt.failures]  # The next attempt shortens the originals.
        changes.add_row(out, job, AttemptEnded(attempt.number, failures, last=bool(job.outcome)))


def _count_time(out: Decision, job: Job, attempt: Attempt) -> None:
    """Charge the attempt to the time limit, unless the fleet cut it short and none of its work was kept."""
    cause = attempt.yielded and attempt.yielded.cause
    fleets_doing = cause in ("preempted", "drained") or any(failure.kind == "node" for failure in attempt.failures)
    if attempt.has_saved or not fleets_doing:
        job.ran_s += out.now - attempt.started_at
    limit = job.wanted.time_limit_s
    if limit and not attempt.succeeded and (cause == "time limit" or job.ran_s >= limit):
        conclude(job, "failed", Failure("setup", "TimeLimit", f"it has reached its time limit of {limit:g} s"))


def _retry_or_conclude(state: State, out: Decision, job: Job, attempt: Attempt) -> None:
    """After an attempt has ended, decide whether the job is over or goes back to the queue."""
    if job.outcome:
        return
    if not attempt.failures:
        can_rerun = attempt.succeeded or (job.steering.halt == "stop" and job.steering.stopped_at)
        if can_rerun and (attempt.storage_error or "").endswith(LOST_PART):
            changes.log(out, job, "its last checkpoint was lost with a rank, so it goes back to the one before")
            if job.steering.halt == "stop" and job.steering.stopped_at:
                job.steering.halt = None  # Its sweep stops it at the same result again.
        elif (attempt.succeeded or job.steering.halt == "stop") and attempt.storage_error:
            message = f"the last checkpoint could not be stored: {attempt.storage_error}"
            conclude(job, "failed", Failure("setup", "StorageError", message))
        elif attempt.succeeded:
            lineage.explain_old_result(out, job, attempt)
            conclude(job, "succeeded")
        return
    cause = attempt.failures[0]
    if cause.kind == "process":
        job.failures += 1
    budget = job.wanted.max_failures
    sweeps.rerun_if_last_save_lost(out, job)
    stopped = job.steering.halt == "stop"
    if moving := relocation.blames_node(cause):
        relocation.record(state, out, job, attempt)
        if relocation.is_hopeless(state, job, cause):
            relocation.clear_blame(state, out, job)
            conclude(job, "failed", cause)
        else:
            text = f"node {cause.node} cannot run it, which spends no retry: {cause.message[:500]}"
            changes.warn_once(out, job, text)
    elif cause.type == OLDER_PEERS and cause.kind == "node":
        job.features = sorted({*job.features, features.RANK_LIBRARY})
    elif cause.type == STORAGE_AWAY:
        relocation.record_outage(state, out, job, cause)
    elif cause.kind == "setup" or (budget != -1 and job.failures > budget) or (stopped and cause.kind == "process"):
        conclude(job, "failed", cause)
    if job.outcome or stopped:
        return
    if cause.kind == "checkpoint" and attempt.resume_from and attempt.resume_from.path.startswith(layout.IN_MEMORY):
        snapshot_commits.reroute(out, job, cause.message)
        return
    if cause.kind == "checkpoint" and attempt.resume_from:
        retention.mark_damaged(out, job, attempt.resume_from)
        changes.warn(out, job, f"{cause.message}; falling back to the checkpoint before it, if there is one")
        return
    progressed = attempt.has_saved or out.now - attempt.started_at > _QUICK_FAILURE_S
    progressed = progressed or (moving and job.refusals <= len(job.suspects))  # Each node is tried once at once.
    job.quick_failures = 1 if progressed else job.quick_failures + 1
    delay = 0.0 if job.quick_failures == 1 else min(_MAX_BACKOFF_S, 0.5 * 2 ** min(job.quick_failures - 2, 10))
    job.not_before = out.now + delay
    when = f"in {delay:g} s" if delay else "now"
    changes.log(out, job, f"attempt {attempt.number} failed: {cause.headline()}; retrying {when}")


def _advance_driver(state: State, out: Decision, job: Job, driver: Attempt) -> None:
    cause = driver.failures[0] if driver.failures else None
    if cause:
        attempts.stop(state, out, driver, "failure")
    replaceable = cause is not None and (cause.kind == "node" or sweeps.should_replace_driver(job, driver, out.now))
    if cause and relocation.blames_node(cause):
        if not driver.exited:
            return
        relocation.record(state, out, job, driver)
        untried = any(name not in job.suspects for name in _driver_hosts(state, job))
        replaceable = relocation.driver_may_move(job, cause, untried=untried)
        job.driver_not_before = 0.0 if untried else out.now + min(_MAX_BACKOFF_S, job.refusals)
        if not replaceable:
            relocation.clear_blame(state, out, job)
    if cause and not replaceable:
        conclude(job, "failed", cause)
    if driver.exited:
        attempts.close(state, out, job, driver)
        job.driver = None
        job.driver_done |= not replaceable
        if job.wanted.sweep and driver.succeeded:
            conclude(job, "succeeded")
        elif job.wanted.sweep and cause and job.outcome is None:
            sweeps.record_driver_loss(out, job, driver)


def start_driver(state: State, out: Decision, job: Job) -> None:
    """Start a driver if the job needs one and a node can take it. The node of rank 0 is preferred."""
    if job.lacks_driver and job.driver_not_before <= out.now:
        if not (names := _driver_hosts(state, job)):
            return
        if problem := sweeps.why_unplaceable(state, job):
            conclude(job, "failed", Failure("setup", "TuneError", problem))
        else:
            beside = job.attempts[-1].ranks[0].node if job.attempts else None
            nodes, pool = state.nodes, job.wanted.pool
            names = [name for name in names if name not in job.suspects] or [min(names, key=job.suspects.index)]
            # Upgraded nodes are preferred, since an older node could not open an upgraded driver's snapshots.
            names = [name for name in names if features.PICKLES in nodes[name].info.features] or names
            node = min(names, key=lambda name: (name != beside, nodes[name].info.pool != pool, nodes[name].tasks, name))
            job.driver = attempts.begin(state, out, job, "driver", [Rank(node, {}, [])])
            job.drivers += 1
        changes.reindex(state, out, job)


def _driver_hosts(state: State, job: Job) -> list[str]:
    """Includes the default pool's nodes, since a sweep's own pool may have none until its trials ask for them."""
    pools, required = (job.wanted.pool, DEFAULT), index.of(state).features(job)
    needs = NodeNeeds.of_driver(job.wanted)
    nodes = (node.info for node in state.nodes.values() if node.open and needs.obstacle(node.info) is None)
    return [info.name for info in nodes if info.pool in pools and required.issubset(info.features)]


def _advance_idle(state: State, out: Decision, job: Job) -> None:
    """Set the state of a job that has no attempt: it is queued, paused, or about to finish."""
    if job.state == "queued" or not (job.outcome or job.halted):
        state.replan = True  # It joins the queue, or leaves it and no longer holds up those behind it.
    if job.steering.halt == "stop":
        loss = None if job.outcome else sweeps.lost_last_checkpoint(job)
        conclude(job, "failed" if loss else "succeeded" if job.attempts else "cancelled", loss)
    if job.outcome:
        retention.discard_strays(state, out, job)
    if job.outcome is None and job.halted:
        if job.state != "paused":
            changes.log(out, job, "paused")
        job.state, job.reason = "paused", sweeps.why_paused(job)
    elif job.outcome is None:
        if job.held_back:
            job.reason = dependencies.why_held_back(job)
        elif job.unchecked:
            job.reason = _UNCHECKED
        elif job.not_before > out.now:
            job.reason = "backing off after repeated failures"
        elif job.state == "paused" or job.reason in (_UNCHECKED, snapshot_commits.REASON):
            job.reason = ""
        job.state = "queued"
    elif job.driver:
        job.reason = "running its callbacks"
    elif job.lacks_driver:
        job.reason = f"waiting for a node to run its callbacks on; `fleet cancel {job.id}` ends it without them"
    elif job.doomed or job.condemned:
        job.reason = "deleting old checkpoints"
    else:
        memory_snapshots.release(out, job)
        job.state, job.finished_at = job.outcome, out.now
        reason = job.why_cancelled or "cancelled on request" if job.state == "cancelled" else ""
        job.reason = sweeps.why_ended(job) or (job.error.headline() if job.error else reason)
        changes.log(out, job, f"job {job.state}" + (f": {job.reason}" if job.error else ""))
        del state.jobs[job.id]
