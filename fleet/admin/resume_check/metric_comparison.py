"""Compares the metrics that two runs reported, rank by rank and in order."""

import itertools
from collections import Counter
from collections.abc import Iterator

from fleet.admin.resume_check.differences import Difference, Findings, are_equal, instead
from fleet.admin.resume_check.exemptions import Exemptions
from fleet.admin.resume_check.history import History, Report
from fleet.model import metrics

COUNT = "the number of reports"


def compare(expected: History, found: History, exemptions: Exemptions) -> Findings:
    findings, earliest = Findings(), dict[str, tuple[tuple[int, int, int], Difference]]()
    reasons: dict[str, str | None] = {}
    for rank in sorted({*expected.ranks, *found.ranks}):
        ours, theirs = expected.reports(rank), found.reports(rank)
        for number, (first, second) in enumerate(_paired(ours, theirs, found), 1):
            report = first or second
            assert report
            order = report.steps, number, rank
            if not (first and second):
                # Only rank 0 is stopped at an exact point.
                if not (rank and expected.stopped_at):
                    text = f"{instead(len(theirs), len(ours))}, on rank {rank}"
                    earliest.setdefault(COUNT, (order, Difference(COUNT, text)))
                break
            for name in {**first.values, **second.values}:
                reason = reasons[name] if name in reasons else reasons.setdefault(name, exemptions.of_metric(name))
                if not reason and second.attempt > 1:
                    findings.compared.add(name)
                if are_equal(wanted := first.values.get(name), got := second.values.get(name)):
                    continue
                if reason:
                    findings.exempt[reason].add(name)
                elif name not in earliest or order < earliest[name][0]:
                    earliest[name] = order, Difference(name, f"{instead(got, wanted)}, in {_describe(first, rank)}")
    for _, difference in sorted(earliest.values(), key=lambda pair: pair[0]):
        findings.add(difference)
    return findings


def _paired(ours: list[Report], theirs: list[Report], found: History) -> Iterator[tuple[Report | None, Report | None]]:
    """A resumed script may repeat or skip a report that lay between its save and its next step. That is no fault."""
    if not found.has_steps:
        earlier = [None, *theirs]
        theirs = [each for last, each in zip(earlier, theirs, strict=False) if not _is_repeated(last, each)]
        return itertools.zip_longest(ours, theirs)
    resumes = {attempt.start.steps for attempt in found.attempts[1:]}
    counts = [Counter(_place(each) for each in side if each.steps in resumes) for side in (ours, theirs)]
    shared = counts[0] & counts[1]

    def trimmed(reports: list[Report]) -> Iterator[Report]:
        left = shared.copy()
        for report in reports:
            if report.steps in resumes:
                if not left[place := _place(report)]:
                    continue
                left[place] -= 1
            yield report

    return itertools.zip_longest(trimmed(ours), trimmed(theirs))


def _place(report: Report) -> tuple[object, ...]:
    return report.steps, report.kind, *sorted(report.values)


def _is_repeated(last: Report | None, report: Report) -> bool:
    return last is not None and last.attempt != report.attempt and are_equal(last.values, report.values)


def _describe(report: Report, rank: int) -> str:
    what = f"report {report.number}" if report.kind == "report" else "log"
    counters = ", ".join(f"{name} {value:.15g}" for name, value in metrics.position(report.values).items())
    where = counters or (f"after optimizer step {report.steps}" if report.steps else "")
    return f"rank {rank}'s {what}" + (f" ({where})" if where else "")
