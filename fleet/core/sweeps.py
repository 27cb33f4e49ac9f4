"""Keeps trials in step with their sweep. The policy in the sweep's driver, not this module, decides which trials run.

A sweep is a job with a driver and no gang. Its results feed is its journal, which also gets its trials' changes.
"""

from dataclasses import replace

from fleet.core import attempts, changes, index, wording
from fleet.core.scheduler.fitting import Demand
from fleet.core.scheduler.node_groups import could_ever_hold
from fleet.core.scheduler.node_needs import NodeNeeds
from fleet.model.attempts import Attempt
from fleet.model.checkpoints import CommittedCheckpoint
from fleet.model.commands import Decision
from fleet.model.events import Amended, Halted, Lent
from fleet.model.failures import Failure
from fleet.model.jobs import Job, JobState
from fleet.model.result_rows import TrialChanged, TrialSaved
from fleet.model.state import State

_QUICK_LOSS_S = 60.0
_QUICK_LOSSES = 5


# The sweep.


def why_unplaceable(state: State, job: Job) -> str | None:
    """Why a sweep that is about to begin could never run its trials."""
    spec = job.wanted
    if spec.sweep is None or job.drivers or spec.if_unplaceable == "wait":
        return None
    needs = NodeNeeds.of(spec)
    for gang in spec.sweep.gangs:
        if not could_ever_hold(state.nodes.values(), spec.pool, Demand(gang, needs=needs)):
            nodes = index.of(state).pool(spec.pool).nodes
            lack = wording.describe_shortfall(gang, spec.pool, nodes.total, nodes.size)
            return f"no trial was started, since no nodes can hold {lack}{_obstacles(state, job, needs)}"
    return None


def should_replace_driver(job: Job, driver: Attempt, now: float) -> bool:
    """Whether to replace a driver that has failed. One that was killed is, unless that keeps happening."""
    cause = driver.failures[0]
    killed = (cause.exit_code or 0) < 0 or cause.type in ("Stopped", "Terminated")
    hopeless = job.quick_failures >= _QUICK_LOSSES and now - driver.started_at <= _QUICK_LOSS_S
    return job.wanted.sweep is not None and killed and not hopeless


def record_driver_loss(out: Decision, sweep: Job, driver: Attempt) -> None:
    if driver.failures[0].kind != "node":
        sweep.quick_failures = 1 if out.now - driver.started_at > _QUICK_LOSS_S else sweep.quick_failures + 1
    changes.log(out, sweep, f"lost its driver ({driver.failures[0].headline()}); another will go on from the journal")


def keep_lent(state: State, out: Decision, sweep: Job, event: Lent) -> None:
    """Protect checkpoints that trials are to start from. The sweep names them, since a trial may have no job yet."""
    sweep.needs = sorted({*sweep.needs, *event.checkpoints}) if event.additional else event.checkpoints
    index.of(state).sync(sweep, out.now)


def trials_of(state: State, sweep: Job) -> list[Job]:
    found = (entry.job for entry in index.of(state).trials.get(sweep.id, {}).values())
    return sorted(found, key=lambda job: job.sequence)


def propagate_to_trials(state: State, out: Decision, sweep: Job) -> bool:
    """Pass a sweep's pause or end on to its trials. Returns whether the sweep is still busy."""
    trials = trials_of(state, sweep)
    for job in trials:
        if _follow_sweep(job, sweep):
            state.replan = True
            changes.mark_dirty(state, out, job)
    if sweep.outcome:
        if sweep.driver:
            attempts.stop(state, out, sweep.driver, "cancel")
        sweep.reason = "stopping its trials" if trials else "stopping its driver"
        return bool(trials or sweep.driver)
    if sweep.paused:
        sweep.reason = "pausing its trials"
        return any(job.attempt for job in trials)
    if sweep.held_back:
        return False
    sweep.state = "running" if sweep.drivers else "queued"
    sweep.reason = "" if sweep.driver else f"waiting for {_node_needed(state, sweep)} to run its driver on"
    if not (sweep.driver or sweep.wanted.driver_is_outside):
        sweep.reason += _obstacles(state, sweep, NodeNeeds.of(sweep.wanted))
    return True


def _obstacles(state: State, sweep: Job, needs: NodeNeeds) -> str:
    node_types = index.of(state).pool(sweep.wanted.pool).nodes.node_types.values()
    return wording.describe_obstacles((needs.obstacle(each.info), each.names) for each in node_types)


def _node_needed(state: State, sweep: Job) -> str:
    required = index.of(state).features(sweep)
    all_older = state.nodes and all(required - set(node.info.features) for node in state.nodes.values())
    return "an upgraded node" if all_older else "a node"


# Its trials.


def adopt(state: State, out: Decision, job: Job) -> None:
    if job.wanted.trial:
        _follow_sweep(job, sweep := _sweep_of(state, job))
        if sweep and sweep.wanted.priority != job.wanted.priority:  # It changed after the driver had read it.
            job.spec = job.wanted.model_copy(update={"priority": sweep.wanted.priority})
        job.steering.told = _fingerprint(job)


def halt(state: State, out: Decision, job: Job, event: Halted) -> None:
    if job.outcome:
        return
    final = event.final or job.steering.halt == "stop"
    if job.steering.halt != ("stop" if final else "park"):
        job.steering.halt, state.replan = "stop" if final else "park", True
        changes.log(out, job, f"its sweep {'stops' if final else 'pauses'} it")
    attempt = job.attempt
    if attempt and event.report and attempt.number == event.attempt and attempt.order.stop in (None, "pause"):
        order = replace(attempt.order, stop="pause", report=event.report, final=final)
        attempts.set_order(state, out, attempt, order)
    if final and event.report:
        job.steering.stopped_at = event.attempt, event.report
        rerun_if_last_save_lost(out, job)


def rerun_if_last_save_lost(out: Decision, job: Job) -> None:
    """Resume a trial that was stopped in a report, and lost its node before that report's checkpoint was saved.

    Its sweep lets it run to the same iteration, and stops it there again.
    """
    if job.steering.halt == "stop" and _failure_before_last_save(job):
        job.steering.halt = None
        changes.log(out, job, "it lost its node before its last result was saved, so it runs to that result again")


def lost_last_checkpoint(job: Job) -> Failure | None:
    """The failure to report if a trial that its sweep has stopped lacks the checkpoint of its last result."""
    cause = _failure_before_last_save(job)
    newest = job.checkpoints[-1].number if job.checkpoints else -1
    if cause is None and newest < job.next_checkpoint - 1:
        reporting = [attempt for attempt in job.attempts if any(rank.reports for rank in attempt.ranks)]
        cause = _node_failure(reporting[-1]) if reporting else None
    if cause is None:
        return None
    return Failure("setup", "StorageError", f"the last checkpoint could not be stored: {cause.message}")


def unpark(out: Decision, job: Job) -> None:
    if job.steering.halt == "park":
        job.steering.halt, job.not_before = None, 0.0
        job.steering.told = ""  # If this batch parks it again, its sweep must still hear so.
        changes.log(out, job, "its sweep resumes it")


def amend(state: State, out: Decision, job: Job, event: Amended) -> None:
    path = event.spec.start_from if event.donor else job.wanted.start_from
    job.spec, state.replan = event.spec.model_copy(update={"start_from": path, "priority": job.wanted.priority}), True
    job.claim = None
    if event.donor:
        job.steering.rebased = job.attempts[-1].number if job.attempts else 0
        changes.log(out, job, f"its sweep has it take over from {event.donor}, at {path}")


def report_state(state: State, out: Decision, job: Job) -> None:
    if (sweep := _sweep_of(state, job)) and (told := _fingerprint(job)) != job.steering.told:
        job.steering.told = told
        failures = job.attempts[-1].failures if job.attempts else []
        error = job.error or (failures[0] if failures and job.state == "queued" else None)
        error = error and replace(error)  # The next attempt shortens the original.
        changes.add_row(out, sweep, TrialChanged(job.id, *_trial_state(job), error, job.steering.abandoned))
        if sweep.outcome or sweep.paused:
            changes.mark_dirty(state, out, sweep)


def report_checkpoint(state: State, out: Decision, job: Job, checkpoint: CommittedCheckpoint) -> None:
    """Commits can overtake each other, and the sweep takes the last that it hears of for the trial's latest."""
    if (sweep := _sweep_of(state, job)) and checkpoint.number >= job.checkpoints[-1].number:
        changes.add_row(out, sweep, TrialSaved(job.id, checkpoint.attempt, checkpoint.path))


def warn(state: State, out: Decision, job: Job, reason: str) -> None:
    if (sweep := _sweep_of(state, job)) and (text := f"trials are held up: {reason}") not in sweep.warnings:
        changes.warn(out, sweep, text)
        out.jobs[sweep.id] = sweep


def why_paused(job: Job) -> str:
    trial = job.wanted.trial
    if trial is None or job.paused:
        return f"paused; `fleet resume {job.id}` continues it"
    if job.steering.suspended:
        return f"paused with its sweep; `fleet resume {trial.sweep}` continues it"
    return "paused by its sweep's scheduler, which may resume it"


def why_ended(job: Job) -> str | None:
    if job.steering.abandoned:
        return "its sweep ended first; if that is restored, the trial goes on as a new job"
    return "stopped by its sweep" if job.steering.halt == "stop" and not job.error else None


def _follow_sweep(job: Job, sweep: Job | None) -> bool:
    """Apply the sweep's pause or end to a trial. Returns whether that changed the trial."""
    if job.outcome or job.steering.halt == "stop":
        return False
    if sweep is None or sweep.outcome:
        if job.steering.stopped_at:  # The sweep counts it as finished, so a restore would not resume it.
            job.steering.halt = "stop"
        else:
            job.outcome, job.steering.abandoned = "cancelled", True
        return True
    changed, job.steering.suspended = job.steering.suspended != sweep.paused, sweep.paused
    return changed


def _failure_before_last_save(job: Job) -> Failure | None:
    """The node failure that ended the attempt in which the trial was stopped, if no checkpoint is of that report."""
    number, report = job.steering.stopped_at or (0, 0)
    attempt = next((each for each in job.attempts if each.number == number and each.ended_at is not None), None)
    known = filter(None, (*job.checkpoints, *(each.resume_from for each in job.attempts)))
    if attempt is None or any(
        (each.job_id, each.attempt) == (job.id, number) and each.index >= report for each in known
    ):
        return None
    return _node_failure(attempt)


def _node_failure(attempt: Attempt) -> Failure | None:
    return next((failure for failure in attempt.failures if failure.kind == "node"), None)


def _trial_state(job: Job) -> tuple[JobState, int, bool, bool]:
    """The first fields of `TrialChanged`. A change in any of them is reported."""
    parked = job.state == "paused" and job.steering.halt == "park"
    return job.state, job.attempts[-1].number if job.attempts else 0, parked, job.paused


def _fingerprint(job: Job) -> str:
    """It is stored with the job, so a change to its form would make the next leader report every trial again."""
    state, attempt, parked, held = _trial_state(job)
    return repr({"state": state, "attempt": attempt, "parked": parked, "held": held})


def _sweep_of(state: State, job: Job) -> Job | None:
    return state.jobs.get(job.wanted.trial.sweep) if job.wanted.trial else None
