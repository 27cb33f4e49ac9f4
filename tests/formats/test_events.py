"""Neighbouring releases share the inbox, so an event keeps its stored name whatever its class is called."""

from fleet.model import codec, events

SAME_AS_THE_CLASS = """
    Submitted Requested Prioritized Drained Undrained ClosureFound NodeForgotten TraceAsked Halted Unparked Amended
    Lent NodeJoined NodeGone RankClaimed RankFailed RankExited RankResumed RankStalled RankRevived RankInspected
    RankPassed PartReported PartStored Uploading Troubled TookOver Tick StartChosen PartNamed PartListed
    NamesCompared Transferring PartHeld SnapshotCopied SnapshotUploaded SnapshotNamed
    RecoveryOffered RankRecovered RecoveryFailed ImageResolved DeletionAsked Validated
"""
RENAMED = {
    events.StorageChecked: "Found",
    events.DecisionFailed: "Crashed",
    events.DependencyEnded: "Awaited",
    events.ManifestWritten: "Published",
    events.MarkedForDeletion: "Condemned",
    events.DeletionEnded: "Discarded",
    events.ProjectConfigured: "Configured",
}


def test_every_event_has_the_name_that_it_has_always_been_stored_under():
    expected = {getattr(events, name): name for name in SAME_AS_THE_CLASS.split()} | RENAMED
    assert expected == events.STORED_NAMES
    kinds = {kind for kind in vars(events).values() if isinstance(kind, type) and issubclass(kind, events.Event)}
    assert expected.keys() == kinds - {events.Event, events.JobEvent, events.RankEvent}


def test_a_renamed_event_is_written_and_read_under_its_stored_name():
    event, stored = events.DependencyEnded("a", "b", "failed"), b'1 Awaited {"job_id":"a","other":"b","state":"failed"}'
    assert (codec.encode_event(event), codec.decode_event(stored)) == (stored, event)
