"""Does in a queued sweep's driver what a submitter does for any other sweep: it builds and stores the definition."""

import dataclasses
import sys

from fleet.client.driver_backend import DriverBackend, persistently
from fleet.launch import sweeps
from fleet.model import layout
from fleet.model.errors import SpecError
from fleet.model.jobs import Job
from fleet.store.jobs import sweep_runs
from fleet.store.objects.storage import open_storage
from fleet.system import pickles
from fleet.train import pickling
from fleet.tune.engine.definition import Definition
from fleet.tune.runtime import packaging


def prepare(backend: DriverBackend, job: Job) -> tuple[Job, Definition]:
    """Return the job with its spec filled in, and its definition. Every step is safe for a later driver to repeat."""
    sweep = job.wanted.sweep
    assert sweep
    (definition,) = pickles.loads(_stored_definition(backend, job, sweep.earlier))
    persistently(lambda: sweep_runs.take_name(job.home, job.root, [*sweep.earlier, job.id]))
    metric, mode, trials = packaging.outline(definition)
    python = "{}.{}".format(*sys.version_info)
    filled = sweep.model_copy(update={"metric": metric, "mode": mode, "trials": trials, "python": python})
    persistently(lambda: backend.describe_sweep(filled))
    return dataclasses.replace(job, spec=job.wanted.model_copy(update={"sweep": filled})), definition


def _stored_definition(backend: DriverBackend, job: Job, earlier: list[str]) -> bytes:
    """A definition has random seeds, so only the first driver builds one."""
    home, key = open_storage(job.home), layout.sweep_definition(job.id)
    if persistently(lambda: home.exists(key)):
        return persistently(lambda: home.get(key))
    before = persistently(lambda: backend.get(earlier[-1], job.home)) if earlier else None
    try:
        definition = persistently(
            lambda: sweeps.define_queued(job.wanted, before and {**before, "home": job.home, "root": job.root})
        )
        packaging.dry_run(definition, job.wanted.command)
    except SpecError as error:  # A message has no lines for a `FieldError` to point at.
        raise SpecError(str(error)) from None
    data = pickling.dumps(the_sweep=definition)
    persistently(lambda: home.put(key, data))
    return data
