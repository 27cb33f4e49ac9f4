"""Runs a job undisturbed and then with kills, and judges the two. A third run is made only to rule out chance."""

from collections.abc import Collection
from dataclasses import replace

from fleet.admin.resume_check import causes, isolation, runs, schedule
from fleet.admin.resume_check.comparison import Comparison
from fleet.admin.resume_check.exemptions import Exemptions
from fleet.admin.resume_check.history import Attempt
from fleet.admin.resume_check.runs import Run
from fleet.admin.resume_check.verdict import Verdict
from fleet.client import result
from fleet.client.backend import PackedJob
from fleet.client.display import console
from fleet.launch.requests import Request
from fleet.model.errors import FleetError
from fleet.model.resume_drill import Position, ResumeDrill

_DIFFERS = "the interrupted run does not end as the undisturbed one"
_SEEDING = "Seed torch, numpy and Python on every rank. On GPUs, also call torch.use_deterministic_algorithms(True)"


def check(request: Request, *, stop_after: int | None, kills: int, ignore: Collection[str]) -> Verdict:
    exemptions = Exemptions(ignore)
    checker = _Checker(isolation.pack(request), stop_after, exemptions)
    try:
        verdict = checker.judge(kills)
    except (KeyboardInterrupt, FleetError):
        if checker.runs:
            console.say(f"to remove the runs that had ended: fleet rm {' '.join(each.id for each in checker.runs)}")
        raise
    if len(checker.runs) > 1:
        verdict.kills = _describe_kills(checker.runs[1])
    if verdict.outcome in ("exact", "differs"):
        verdict.notes += [f"--ignore {pattern} matched nothing" for pattern in exemptions.unused_patterns]
    verdict.jobs = runs.remove(checker.runs) if verdict.outcome == "exact" else [each.id for each in checker.runs]
    return verdict


class _Checker:
    def __init__(self, packed: PackedJob, stop_after: int | None, exemptions: Exemptions) -> None:
        self._packed, self._exemptions = packed, exemptions
        self._undisturbed = ResumeDrill(stop=Position(saves=stop_after) if stop_after else None)
        self.runs: list[Run] = []

    def judge(self, kills: int) -> Verdict:
        expected = self._run(self._undisturbed, "undisturbed run")
        if problem := _why_unfinished(expected, "undisturbed") or _why_unusable(expected):
            return Verdict("inconclusive", problem)
        if not (drill := schedule.plan(expected, kills)).kills:
            return Verdict("inconclusive", _why_no_kills(expected))
        found = self._run(drill, "interrupted run")
        if crash := _crash_after_resume(found):
            return Verdict("differs", crash)
        if problem := _why_unfinished(found, "interrupted") or _why_not_resumed(found):
            return Verdict("inconclusive", problem)
        ends = [run.history.stopped_at for run in (expected, found)]
        if found.history.has_missed_commit and ends[0] != ends[1]:
            problem = f"a save was not committed, so the runs stopped at different points; see `fleet logs {found.id}`"
            return Verdict("inconclusive", problem)
        return self._compare(expected, found)

    def _run(self, drill: ResumeDrill, label: str) -> Run:
        self.runs.append(run := runs.run(self._packed, drill, label))
        # A job that is still running may have a newer checkpoint by the time of the next run.
        spec = self._packed.spec.model_copy(update={"start_from": run.record["spec"]["start_from"]})
        self._packed = replace(self._packed, spec=spec)
        return run

    def _compare(self, expected: Run, found: Run) -> Verdict:
        comparison = Comparison(expected, found, self._exemptions)
        divergence, resumed = comparison.divergence, found.history.attempts[1:]
        if unread := next((each for each in resumed if not _has_resumed(expected, found, each)), None):
            verdict = comparison.verdict("differs", "the interrupted run does not go on from its checkpoint")
            return replace(verdict, causes=[causes.unread(expected.history, unread)])
        if not comparison.is_same:
            if divergence and divergence.number <= resumed[0].start.steps and comparison.trains_differently:
                return _not_deterministic(comparison, found, "the two runs differ before the first kill")
            if not causes.of_lost_state(expected.history, found.history, divergence):
                again = self._run(self._undisturbed, "second undisturbed run")
                if problem := _why_unfinished(again, "second undisturbed"):
                    return comparison.verdict("inconclusive", f"the runs differ, but {problem}")
                if (repeat := Comparison(expected, again, self._exemptions)).trains_differently:
                    return _not_deterministic(repeat, found, "two undisturbed runs differ")
                comparison.excuse(repeat)
        if not comparison.is_same:
            why = causes.diagnose(
                expected.history, found.history, divergence, comparison.metrics, comparison.checkpoint
            )
            return replace(comparison.verdict("differs", _DIFFERS), causes=why)
        if not (evidence := comparison.evidence_of_resuming()):
            return comparison.verdict("inconclusive", "the job produced nothing to compare after its last resume")
        return replace(
            comparison.verdict("exact", "the interrupted run ends as the undisturbed one"), compared=evidence
        )


def _not_deterministic(comparison: Comparison, found: Run, evidence: str) -> Verdict:
    verdict = comparison.verdict(
        "not deterministic", f"{evidence}, so the check cannot show that the job resumes exactly"
    )
    notes = [_SEEDING] if found.history.has_steps else [_SEEDING, "If what differs is no part of training, --ignore it"]
    return replace(verdict, causes=causes.within(found.history), notes=notes)


def _has_resumed(expected: Run, found: Run, attempt: Attempt) -> bool:
    """Some file systems do not show reads. A first step that begins with the right weights shows one too."""
    steps = expected.history.steps(0)
    if found.was_read(attempt) or not (attempt.steps[0] and (wanted := steps.get(attempt.start.steps + 1))):
        return found.was_read(attempt)
    return steps[1].weights != wanted.weights == attempt.steps[0][0].weights


def _why_unfinished(run: Run, label: str) -> str | None:
    attempt = run.faulty_attempt
    if run.has_finished and not attempt:
        return None
    failure = attempt.failures[0] if attempt and attempt.failures else run.record["error"]
    if failure:
        problem = f"the {label} run did not finish, since {result.describe(failure, traceback=False)}"
        if failure["type"] == "FileNotFoundError":
            problem += ". The check runs in a copy of the folder, without ignored files or the checkpoint folder"
        return f"{problem}; see `fleet logs {run.id}`"
    if attempt and not attempt.is_last:
        return f"the {label} run was paused or preempted; run the check again"
    return f"the {label} run was {run.record['state']}: {run.record['reason']}"


def _why_unusable(run: Run) -> str | None:
    if run.checkpoint is None:
        return (
            "the job committed no checkpoint, so it has nothing to resume from. Call save_state, report a checkpoint, "
            "or name a plain script's folder with --checkpoint-dir"
        )
    if (steps := run.history.steps(0)) and steps[max(steps)].is_nan:
        return "the job's weights become NaN, and all runs that do so end alike"
    return None


def _why_no_kills(run: Run) -> str:
    history = run.history
    if not (history.has_steps or history.attempts[0].reports[0]):
        return (
            "the job shows neither optimizer steps nor reports, so two runs cannot be stopped at the same point; "
            "leave out --stop-after, and shorten the job instead"
        )
    advice = "raise --stop-after" if history.stopped_at else "make it save more often"
    return f"the job does not train on after a committed checkpoint, so a kill would test nothing; {advice}"


def _crash_after_resume(run: Run) -> str | None:
    attempt = run.faulty_attempt
    if not (attempt and attempt.number > 1 and attempt.failures and attempt.failures[0]["kind"] == "process"):
        return None
    failure = result.describe(attempt.failures[0], traceback=False)
    return f"the job fails when it is resumed: in attempt {attempt.number}, {failure}; see `fleet logs {run.id}`"


def _why_not_resumed(run: Run) -> str | None:
    if len(run.history.attempts) == 1:
        return "the job finished before a kill could follow a commit; make it run for longer after its first save"
    if any(attempt.resumed_at_report is None for attempt in run.history.attempts[1:]):
        return f"a restart was offered no checkpoint; see `fleet logs {run.id}`"
    return None


def _describe_kills(run: Run) -> list[str]:
    described = []
    for killed, resumed in zip(run.history.attempts, run.history.attempts[1:], strict=False):
        if (at := killed.killed_at) and at.steps:
            described.append(f"after optimizer step {at.steps}, to resume after step {resumed.start.steps}")
        elif at:
            described.append(f"after save {at.saves}" if at.saves else "after a commit")
    return described
