"""Chooses where to kill a job, from what its undisturbed run did."""

import itertools

from fleet.admin.resume_check.history import History
from fleet.admin.resume_check.runs import Run
from fleet.model import layout
from fleet.model.resume_drill import Kill, Position, ResumeDrill


def plan(undisturbed: Run, most: int) -> ResumeDrill:
    """It has no kills if the job does nothing after a checkpoint that could show how it resumed."""
    history = undisturbed.history
    if not (history.has_steps or history.attempts[0].reports[0]):
        return ResumeDrill(kills=[] if history.stopped_at else [Kill()] * most)
    rooms = _room_after_saves(history)
    gap = 2 if _saves_alone(undisturbed) else 1
    end = len(rooms) - gap if history.stopped_at else len(rooms)
    usable = [at for at in range(gap - 1, end, gap) if rooms[at] and (history.saves[at].steps or not history.has_steps)]
    # Two saves in a row cannot both end an epoch, unless all do. The later kills reach schedules' later phases.
    spread = [usable[-1 - (len(usable) - 2) * each // (most - 2)] for each in range(most - 2)] if usable[2:] else []
    chosen = sorted({*usable[: min(most, 2)], *spread})
    # Every other kill comes halfway to the next save. So does a second kill, if there is only one save to use.
    if len(chosen) == 1 and most > 1 and rooms[chosen[0]] > 1:
        chosen *= 2
    kills = [
        Kill(after=_cue(history, history.saves[at]), delay=rooms[at] // 2 if number % 2 else 0)
        for number, at in enumerate(chosen)
    ]
    return ResumeDrill(kills=kills, stop=history.stopped_at and _cue(history, history.stopped_at))


def _room_after_saves(history: History) -> list[int]:
    """How many steps follow each save before the next or the end. Without steps, how many reports."""
    attempt = history.attempts[0]
    if history.has_steps:
        marks = [*(save.steps for save in history.saves), len(attempt.steps[0])]
    else:
        marks = [*history.reports_at_saves, len(attempt.reports[0])]
    return [later - earlier for earlier, later in itertools.pairwise(marks)]


def _cue(history: History, save: Position) -> Position:
    """Steps are the better guide, since a resumed job may well save once more or once less."""
    return Position(steps=save.steps) if history.has_steps else save


def _saves_alone(run: Run) -> bool:
    """Whether only rank 0 of several reports. Such an attempt's first commit comes only after its second save."""
    assert run.checkpoint
    reports = run.history.attempts[0].reports
    others_report = any(each.kind == "report" for rank in reports if rank for each in reports[rank])
    needs_no_others = layout.is_snapshot(run.checkpoint["id"]) or ".rank" in run.checkpoint["id"]
    return run.record["spec"]["workers"] > 1 and not (others_report or needs_no_others)
