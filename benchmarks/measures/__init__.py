"""One module a measure. Each has a `measure(bench)` that gives its rows of the table."""

from benchmarks.measures import checkpoint, cold, goodput, idle, ingest, memory, recovery, report, start, step

MEASURES = {
    module.__name__.rpartition(".")[2]: module.measure
    for module in (start, cold, report, step, idle, recovery, checkpoint, goodput, memory, ingest)
}
WITH_RAY = frozenset({"start", "report", "checkpoint", "ingest"})
