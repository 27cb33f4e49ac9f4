"""A rank's state says whether it was asked to stop, whatever the order of events."""

import functools

import pytest

from workers.attempt.rank_state import RankState


@pytest.mark.parametrize(
    ("events", "state"),
    [
        ("start exit", RankState.EXITED),
        ("start kill_at_exit exit", RankState.EXITED),
        ("start terminate kill_at_exit exit", RankState.STOPPED),
        ("start ask_to_stop exit", RankState.STOPPED),
        ("start kill terminate exit", RankState.STOPPED),
        ("ask_to_stop start kill exit", RankState.STOPPED),
        ("ask_to_stop exit", RankState.STOPPED),
    ],
)
def test_a_rank_has_finished_only_if_nobody_asked_it_to_stop(events, state):
    assert functools.reduce(RankState.after, events.split(), RankState.PENDING) is state
