"""Quarantines a node that keeps failing jobs. A failure counts only once the same program has worked elsewhere."""

import hashlib

from fleet.core import changes, index, wording
from fleet.model.attempts import Attempt
from fleet.model.commands import Decision
from fleet.model.failures import MEMORY_LIMIT, Failure
from fleet.model.jobs import Job
from fleet.model.nodes import Closure, EarlyFailure
from fleet.model.state import State

STRIKES = 3
SUSPECTS_KEPT = 16
_QUICK_S = 60.0
_FAULTS_KEPT = 16
_PROGRAMS_KEPT = 1000


def record_failure(state: State, out: Decision, job: Job, attempt: Attempt, cause: Failure) -> None:
    """Suspect a node on which an attempt failed early. After any progress, the retry is better off with its cache."""
    node = state.nodes.get(cause.node or "")
    got_somewhere = attempt.commits or any(rank.reports for rank in attempt.ranks)
    is_early = not got_somewhere and out.now - attempt.started_at <= _QUICK_S
    if node is None or cause.kind not in ("process", "setup") or not is_early:
        return
    if job.wanted.resume_drill or cause.type == MEMORY_LIMIT:  # Its ranks are killed on purpose.
        return
    name, program = node.info.name, _program_hash(job)
    suspect(job, name)
    others = [fault for fault in node.faults if fault.job_id != job.id]
    node.faults = [*others, EarlyFailure(program, job.id, cause.headline())][-_FAULTS_KEPT:]
    changes.mark_node_dirty(state, out, node)
    if index.of(state).worked.get(program, set()) - {name}:
        _confirm_failures(state, out, job, name, program)


def suspect(job: Job, name: str) -> None:
    job.suspects = [*(other for other in job.suspects if other != name), name][-SUSPECTS_KEPT:]


def record_success(state: State, out: Decision, job: Job, attempt: Attempt) -> None:
    """The attempt has succeeded, or committed its first checkpoint."""
    known, program, hosts = index.of(state), _program_hash(job), {rank.node for rank in attempt.ranks}
    known.worked.pop(program, None)
    known.worked[program] = hosts
    if len(known.worked) > _PROGRAMS_KEPT:
        del known.worked[next(iter(known.worked))]
    job.suspects = [name for name in job.suspects if name not in hosts]
    job.refusals = 0
    known.refresh()
    for name in sorted(known.faulted):
        if name in hosts:
            state.nodes[name].faults, state.nodes[name].trouble = [], ""
            changes.mark_node_dirty(state, out, state.nodes[name])
        else:
            _confirm_failures(state, out, job, name, program)


def _confirm_failures(state: State, out: Decision, working_job: Job, name: str, program: str) -> None:
    node = state.nodes[name]
    for fault in node.faults:
        if fault.program == program and not fault.proven:
            fault.proven = True
            changes.mark_node_dirty(state, out, node)
    proven = [fault for fault in node.faults if fault.proven]
    if len(proven) < STRIKES or not node.open or all(fault.program != program for fault in proven):
        return
    # At most half of a pool is quarantined: if more nodes seem broken, the cause is probably not the nodes.
    peers = [other for other in state.nodes.values() if other.info.pool == node.info.pool and other.state == "ready"]
    if 2 * (1 + sum(bool(other.closure and other.closure.kind == "quarantined") for other in peers)) <= len(peers):
        jobs = wording.listed([fault.job_id for fault in proven])
        reason = f"it failed {len(proven)} jobs that work on other nodes ({jobs}); the last with {proven[-1].headline}"
        node.closure, state.replan = Closure("quarantined", reason), True
        changes.mark_node_dirty(state, out, node)
        changes.warn(out, working_job, f"node {name} is quarantined: {reason}")


def _program_hash(job: Job) -> str:
    spec = job.wanted
    what = spec.command, spec.function and spec.function.blob, spec.code, spec.working_dir, spec.env, spec.params
    how = spec.python, spec.pip, spec.workers, spec.gpus_per_worker, spec.trial and spec.trial.params
    given = spec.start_from, spec.secrets, spec.preload
    where = (spec.image, spec.uv, spec.conda, spec.mount, spec.startup_hook)
    return hashlib.sha256(repr((what, how, given, *filter(None, where))).encode()).hexdigest()[:16]
