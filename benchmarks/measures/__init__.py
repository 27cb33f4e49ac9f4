"""Each measure is a function of a `Bench` that gives its rows of the table."""

from benchmarks.measures import (
    asha,
    checkpoint,
    cold,
    flood,
    goodput,
    history,
    idle,
    ingest,
    memory,
    preload,
    profile,
    recovery,
    report,
    scale,
    scheduling,
    soak,
    start,
    step,
    sweep,
    trial,
)

MEASURES = {
    module.__name__.rpartition(".")[2]: module.measure
    for module in (
        start,
        cold,
        report,
        step,
        idle,
        recovery,
        preload,
        checkpoint,
        goodput,
        memory,
        ingest,
        trial,
        profile,
        asha,
        scheduling,
        scale,
        history,
        flood,
        soak,
    )
} | {"trials": sweep.overhead, "slots": sweep.slots, "growth": sweep.growth}
WITH_RAY = frozenset({"start", "report", "checkpoint", "ingest", "trials"})
