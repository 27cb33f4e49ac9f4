"""Which score a snapshot of a script's folder gets. The clock and the files are the test's own."""

import json

import pytest

from workers.checkpoints.folders import Entry
from workers.checkpoints.snapshot_scores import Scores


def scores_of(story):
    """Each save's metrics once the story is over. `.` is a second, `t` a step, `s` a save, and `r` a report."""
    scores, now_ns, stepped_ns, saved = Scores("score"), 10**9 + 1, None, []
    for position, event in enumerate(story):
        now_ns += 10**9 if event == "." else 10**6
        if event == "t":
            stepped_ns = now_ns
            scores.add_step(now_ns, exact=True)
        elif event == "s":
            saved.append({"model.pt": Entry(1, now_ns)})
            scores.observe(saved[-1])
        elif event == "r":
            scores.announce(now_ns, stepped_ns)
            scores.add_report(json.dumps({"score": story[:position].count("r") + 1}).encode())
    taken = [json.loads(scores.take(each, has_steps="t" in story)) for each in saved]
    return [each.get("score", "interim" if each.get("interim") else "unknown") for each in taken]


@pytest.mark.parametrize(
    ("story", "expected"),
    [
        ("ts.rts.r", [1, 2]),
        ("t.rst.rs", [1, 2]),
        ("rts.rts.r", [2, 3]),
        ("st.rst.rs", ["interim", 1, 2]),
        ("tsts.rts", ["interim", 1, "interim"]),
        ("ts.r.r", ["unknown"]),
    ],
)
def test_a_save_gets_the_score_that_no_optimizer_step_separates_from_it(story, expected):
    assert scores_of(story) == expected


@pytest.mark.parametrize(
    ("story", "expected"),
    [
        ("sr.sr", [1, 2]),
        ("rs.r.rs", [1, 3]),
        ("s.rs.r", ["unknown", "unknown"]),
        ("r.sr.s", ["unknown", "unknown"]),
    ],
)
def test_without_steps_a_save_is_ranked_only_if_saves_and_reports_come_together(story, expected):
    assert scores_of(story) == expected
