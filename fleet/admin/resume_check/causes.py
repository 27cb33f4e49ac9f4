"""Works out why a resumed run differs, from what was seen at the first step that does."""

import itertools
import re
from typing import Literal, NamedTuple

from fleet.admin.resume_check import step_comparison
from fleet.admin.resume_check.differences import Findings
from fleet.admin.resume_check.history import Attempt, History
from fleet.admin.resume_check.metric_comparison import COUNT
from fleet.admin.resume_check.step_comparison import Divergence

Kind = Literal["checkpoint", "older save", "weights", "optimizer", "schedule", "random", "data", "other"]

_TITLES: dict[Kind, str] = {
    "checkpoint": "no checkpoint is read",
    "older save": "an older save is read",
    "weights": "the model's weights are not restored",
    "optimizer": "the optimizer's state is not restored",
    "schedule": "the learning rate's schedule is not restored",
    "random": "the random streams are not restored",
    "data": "the data position is not restored",
    "other": "some other state is not restored",
}
_COUNTER = re.compile(r"(epoch|step|global_step|iter|iteration|iter_num)( in .*)?")
_OPTIMIZER_STEP = re.compile(r"(.*\.)?state\..*\.step in .*")


class Cause(NamedTuple):
    kind: Kind
    evidence: str
    is_likely: bool = True
    """Otherwise it is one of several that the evidence cannot tell apart."""

    def describe(self) -> str:
        return f"{_TITLES[self.kind]}: {self.evidence}"


def unread(expected: History, attempt: Attempt) -> Cause:
    if older := _older_save(expected, attempt):
        return older
    advice = "Call load_state or get_checkpoint, or give a plain script --resume-args"
    return Cause("checkpoint", f"attempt {attempt.number} was offered one, and no rank was seen to read it. {advice}")


def of_lost_state(expected: History, found: History, divergence: Divergence | None) -> list[Cause]:
    """The causes that are plain at the first step of a resumed attempt, which must begin with what was saved."""
    resumed = (each for each in found.attempts[1:] if divergence and each.start.steps == divergence.number - 1)
    if not (divergence and (attempt := next(resumed, None))):
        return []
    older = _older_save(expected, attempt)
    return [older] if older else _lost_state(divergence)


def within(found: History) -> list[Cause]:
    """A step that a kill undid is taken again from the same state, even by a job that is not deterministic."""
    for killed, resumed in itertools.pairwise(found.attempts):
        undone = killed.steps[0][resumed.start.steps - killed.start.steps :]
        if undone and resumed.steps[0] and resumed.start.steps > killed.start.steps:
            return _lost_state(Divergence(resumed.start.steps + 1, 0, undone[0], resumed.steps[0][0]))
    return []


def _lost_state(divergence: Divergence) -> list[Cause]:
    evidence = f"step {divergence.number}, the first after a resume, begins with other values"
    kinds: tuple[Kind, ...] = ("weights", "optimizer")
    return [Cause(kind, evidence) for kind in kinds if kind in divergence.parts]


def _older_save(expected: History, attempt: Attempt) -> Cause | None:
    steps, start = expected.steps(0), attempt.start.steps
    weights = attempt.steps[0][0].weights if attempt.steps[0] else None
    alike = [number - 1 for number, step in steps.items() if weights is not None and step.weights == weights]
    if not alike or alike[0] == 0 or alike[-1] >= start:
        return None
    evidence = f"attempt {attempt.number} begins with the weights from after step {alike[-1]}, and not step {start}"
    return Cause("older save", f"{evidence}. A resumed script may save under a new name, and go on reading the old one")


def diagnose(
    expected: History, found: History, divergence: Divergence | None, metrics: Findings, checkpoint: Findings
) -> list[Cause]:
    causes = of_lost_state(expected, found, divergence)
    if any(cause.kind in ("older save", "weights") for cause in causes):
        return causes  # Everything else differs as a result.
    if divergence:
        causes += _at_step(expected, found, divergence)
    ours, theirs = max(expected.steps(0), default=0), max(found.steps(0), default=0)
    counters = [each for each in (*metrics.differences, *checkpoint.differences) if _COUNTER.fullmatch(each)]
    if all(cause.kind != "data" for cause in causes):
        if ours != theirs:
            causes.append(Cause("data", f"the loop takes {theirs} optimizer steps in all, instead of {ours}"))
        elif counters or (COUNT in metrics.differences and not expected.has_steps):
            causes.append(
                Cause("data", f"{counters[0] if counters else COUNT} differs, so the loop has lost its place")
            )
    return causes or _without_evidence(expected, divergence, checkpoint)


def _at_step(expected: History, found: History, divergence: Divergence) -> list[Cause]:
    number, parts, causes = divergence.number, divergence.parts, []
    if "rates" in parts and "optimizer" not in parts:  # An optimizer's state holds its rate.
        text = f"at step {number} the rate is {divergence.found.rates} instead of {divergence.expected.rates}"
        causes.append(Cause("schedule", text))
    if "weights" in parts and "batch" not in parts:
        return causes
    streams = _lost_streams(expected, found, divergence)
    drawn = f"step {number} draws other numbers from {' and '.join(streams)}, on rank {divergence.rank}"
    if "batch" not in parts:
        return [*causes, Cause("random", drawn)] if streams and "gradients" in parts else causes
    steps = expected.steps(divergence.rank)
    other_batch = f"step {number} gets another batch"
    if twin := next((each for each, step in steps.items() if step.batch == divergence.found.batch), None):
        other_batch = f"step {number} gets the batch of step {twin}"
    if divergence.found.new_pass and not divergence.expected.new_pass:
        return [*causes, Cause("data", f"{other_batch}, since the loader begins a new pass in the middle of an epoch")]
    is_order_fixed = sum(step.batch == divergence.expected.batch for step in steps.values()) > 1
    if is_order_fixed or not streams:
        hint = "" if twin else ". A sampler's epoch, or a generator of its own, is part of that position"
        return [*causes, Cause("data", f"{other_batch}{hint}")]
    return [
        *causes,
        Cause("random", f"{drawn}, and its batch differs"),
        Cause("data", f"{other_batch}, which is a second fault unless the random streams choose it", is_likely=False),
    ]


def _lost_streams(expected: History, found: History, divergence: Divergence) -> list[str]:
    """The streams that differ at the step, that the step draws from, and that were alike before the first kill."""
    ours, theirs = expected.steps(divergence.rank), found.steps(divergence.rank)
    changed = step_comparison.changed_streams
    unseeded = changed(ours[1], theirs[1]) if 1 in ours and 1 in theirs else []
    drawn = changed(ours.get(divergence.number - 1, divergence.found), divergence.expected)
    lost = changed(divergence.expected, divergence.found)
    return [name for name in lost if name in drawn and name not in unseeded]


def _without_evidence(expected: History, divergence: Divergence | None, checkpoint: Findings) -> list[Cause]:
    if divergence:
        candidates = "a buffer, a module's mode, a gradient scaler, accumulated gradients or a generator of its own"
        return [Cause("other", f"step {divergence.number} differs for no reason that was seen. It may be {candidates}")]
    if expected.has_steps:
        candidates = "a running total, a best score, a buffer or an average of the weights"
        return [Cause("other", f"every optimizer step is the same, so it is something like {candidates}")]
    if step := next(filter(_OPTIMIZER_STEP.fullmatch, checkpoint.differences), None):
        return [Cause("optimizer", f"{step} {checkpoint.differences[step].text}")]
    unseen = "without a torch.optim optimizer, the steps cannot be examined"
    kinds: tuple[Kind, ...] = ("optimizer", "random", "data")
    return [Cause(kind, unseen, is_likely=False) for kind in kinds]
