"""Starting, following and restoring sweeps."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any, Self

from fleet.client import connection
from fleet.client.display import console
from fleet.client.job import Job, get_job
from fleet.client.result import describe
from fleet.model import layout
from fleet.model.errors import FleetError, JobNotFoundError, SpecError, TuneError
from fleet.model.records import JobRecord
from fleet.store.jobs.history import is_sweep
from fleet.store.objects.storage import open_storage
from fleet.system import pickles
from fleet.system.settings import absolute
from fleet.train.config import RunConfig, refuse_filesystem
from fleet.tune.binding import as_bound, can_save
from fleet.tune.engine.definition import Definition, changed_constants, define, revise
from fleet.tune.reporter import CLIReporter
from fleet.tune.result_grid import ResultGrid
from fleet.tune.tune_config import TuneConfig


class SweepJob(Job):
    def result(self, timeout: float | None = None, *, raise_on_error: bool = True) -> ResultGrid:  # type: ignore[override]
        """Wait for the sweep to end. Raises `TuneError` if it failed or was cancelled, unless `raise_on_error` is off.

        A failed trial is only a result, even if the sweep has failed for having no other.
        """
        self._wait_until_stored(timeout)
        record = self._record()
        if raise_on_error and not _ran_to_its_end(record):
            raise _error_of(record)
        return _results(record)


class Tuner:
    """Runs `trainable` once for each config that the searcher draws from `param_space`. Each trial is a job."""

    def __init__(
        self,
        trainable: Any = None,
        *,
        param_space: Mapping[str, Any] | None = None,
        tune_config: TuneConfig | None = None,
        run_config: RunConfig | None = None,
    ) -> None:
        for name, value, kind in (("tune_config", tune_config, TuneConfig), ("run_config", run_config, RunConfig)):
            if not isinstance(value, kind | None):
                raise TypeError(f"{name} must be a {kind.__name__}, not {type(value).__name__}")
        self._bound = None if trainable is None else as_bound(trainable)
        self._space, self._tuning = param_space, tune_config
        self._run: RunConfig = run_config or getattr(trainable, "run_config", None) or RunConfig()
        self._reporter = self._run.progress_reporter or CLIReporter()
        if not isinstance(self._reporter, CLIReporter):
            raise TypeError(f"progress_reporter must be a CLIReporter, not {self._reporter!r}")
        self._start_from: str | None = None
        self._needs_success = True
        self._root: str | None = None
        """The folder of the sweep that this Tuner has submitted or restores."""
        self._job_id: str | None = None
        self._restoring: dict[str, Any] | None = None

    @classmethod
    def restore(
        cls,
        path: str | os.PathLike[str],
        trainable: Any = None,
        resume_unfinished: bool = True,
        resume_errored: bool = False,
        restart_errored: bool = False,
        param_space: Mapping[str, Any] | None = None,
        storage_filesystem: None = None,
        *,
        tune_config: TuneConfig | None = None,
    ) -> Self:
        """The sweep at this path, or with this id. `fit()` follows it if it is still going, and else takes it up again.

        Failed trials go on from their checkpoints with `resume_errored`, or start over with `restart_errored`.
        `param_space` may correct constants. With `tune_config`, a new searcher and scheduler get all results so far.
        """
        refuse_filesystem(storage_filesystem)
        if resume_errored and restart_errored:
            raise SpecError("choose one of resume_errored and restart_errored")
        tuner = cls(trainable, param_space=param_space, tune_config=tune_config)
        tuner._root, tuner._job_id = locate(path)
        errored = "resume" if resume_errored else "restart" if restart_errored else None
        tuner._restoring = {"resume_unfinished": resume_unfinished, "errored": errored}
        return tuner

    @classmethod
    def can_restore(cls, path: str | os.PathLike[str], storage_filesystem: None = None) -> bool:
        refuse_filesystem(storage_filesystem)
        return open_storage(absolute(path)).exists(layout.SWEEP_INDEX)

    def submit(self) -> SweepJob:
        """Queue the sweep and return at once. It goes on if this process ends."""
        return self._submit()

    def _submit(self, *, ends_with_caller: bool = False) -> SweepJob:
        from fleet.client.submission import parent_job, submitting
        from fleet.tune.runtime import packaging

        before = _latest(self._root, self._job_id) if self._root and self._restoring else None
        if before and (live := self._still_going(before)):
            return live
        if self._bound is None:
            raise SpecError("a sweep needs a trainable: pass the function, class, trainer or Script that trials run")
        earlier = [*before["spec"]["sweep"]["earlier"], before["id"]] if before else []
        definition = self._define(before)
        start_from = before["spec"]["start_from"] if before else self._start_from
        packed = packaging.pack(self._bound, definition, earlier, start_from)
        if ends_with_caller and (parent := parent_job.own_attempt()):
            packed = dataclasses.replace(packed, provenance=dataclasses.replace(packed.provenance, parent=parent))
            if parent.attempt > 1 and not before:
                console.say("the sweep starts over after this restart; Tuner.restore would continue the earlier one")
        folder, name = packed.spec.storage_path, packed.spec.name
        replaces = not before and folder and name and Tuner.can_restore(layout.run_folder(folder, name))
        job = submitting.submit(
            packed, f"sweep-{os.urandom(5).hex()}", (before["home"], before["root"]) if before else None
        )
        record = job._record()
        if replaces and self._run.verbose:
            console.say(f"{record['root']} held an earlier sweep; this is a new one, and Tuner.restore continues one")
        self._root, self._job_id = record["root"], job.id
        return SweepJob(job.id, job._backend)

    def fit(self) -> ResultGrid:
        """Run to the end, showing progress. Raises `TuneError` if the sweep fails; a failed trial is only a result.

        Ctrl-C cancels the sweep, which can then be restored. So does the end of the rank that has called this.
        """
        from fleet.client.display import sweep_console

        job = self._submit(ends_with_caller=True)
        with console.cancelling(job):
            if self._run.verbose:
                console.say(f"results of {job.id} are in {self._root}")
                sweep_console.watch(job, self._reporter._columns(), self._reporter.max_report_frequency)
            results = job.result(raise_on_error=False)
        record = job._record()
        failures = self._run.failure_config
        quietly = failures and failures.fail_fast is True and _error_type(record) == "FailFastError"
        if not (_ran_to_its_end(record) or quietly):
            raise _error_of(record) from next(iter(results.errors), None)
        if results.errors and self._run.verbose:
            console.say(f"{results.num_errors} of {len(results)} trials failed. The first: {results.errors[0]}")
        return results

    def get_results(self) -> ResultGrid:
        """The trials so far. The sweep need not have ended, nor its fleet be running."""
        if self._root is None:
            raise TuneError("there are no results yet; call fit() or submit(), or make the Tuner with Tuner.restore")
        return _results(_latest(self._root, self._job_id))

    def _define(self, before: JobRecord | None) -> Definition:
        """Return the definition of a new sweep, or of one that continues the job `before`."""
        from fleet.tune.runtime import packaging

        assert self._bound
        resources = packaging.resources_of(self._bound)
        space = packaging.space_for(self._bound, self._space)
        if before:
            changed_space = None if self._space is None else space
            runs = len(before["spec"]["sweep"]["earlier"]) + 1
            definition = revise(old := _definition(before), changed_space, self._tuning, resources, runs)
            if (changes := changed_constants(old, space)) and not self._has_work_left(before):
                raise SpecError(
                    f"{', '.join(changes)}, but {before['id']} has no trial left to run, so its results would be those "
                    "of the earlier config; start a new sweep, or leave param_space out to read these"
                )
            definition = dataclasses.replace(definition, **self._restoring or {})
            self._run = definition.run_config
        else:
            definition = define(space, self._tuning or TuneConfig(), self._run, resources)
        definition.needs_success, definition.saves_on_request = self._needs_success, can_save(self._bound.trainable)
        definition.trainable_name = getattr(inner := self._bound.trainable, "__name__", type(inner).__name__)
        return definition

    def _changes(self, record: JobRecord) -> list[str]:
        """Describe how this Tuner's constants differ from the restored sweep's. Raise if the dimensions differ."""
        from fleet.tune.runtime import packaging

        if self._space is None:
            return []
        old = _definition(record)
        space = packaging.space_for(self._bound, self._space) if self._bound else dict(self._space)
        revise(old, space, None, old.resources, 0)
        return changed_constants(old, space)

    def _require_same(self, settings: Mapping[str, Any], *, constants: bool) -> None:
        """Refuse changed settings, since `tune.run(resume=...)` would continue with the earlier sweep's."""
        assert self._root
        record = _latest(self._root, self._job_id)
        old = _definition(record)
        known = {**vars(old.tune_config), "stop": old.run_config.stop}
        changes = [f"{name} was {known[name]!r} and is now {v!r}" for name, v in settings.items() if v != known[name]]
        if changes := changes + (self._changes(record) if constants else []):
            raise SpecError(
                f"the sweep at {self._root} is another than this one: {', '.join(changes)}. Choose a new name, or "
                "change that sweep with Tuner.restore"
            )

    def _has_work_left(self, record: JobRecord) -> bool:
        reruns_failures = self._restoring and self._restoring["errored"] and _results(record).errors
        return bool(not _ran_to_its_end(record) or self._tuning or reruns_failures)

    def _still_going(self, record: JobRecord) -> SweepJob | None:
        backend = connection.current()
        backend.connect()
        if not backend.is_live(record["id"]):
            return None
        if self._restoring != {"resume_unfinished": True, "errored": None} or self._tuning or self._changes(record):
            raise TuneError(f"{record['id']} has not ended, so it cannot be changed; wait for it, or cancel it first")
        console.say(f"{record['id']} is still going, so it is followed as it is")
        return SweepJob(record["id"], backend)


def locate(path: str | os.PathLike[str]) -> tuple[str, str | None]:
    """The sweep's root, and its job if that is what was given."""
    from fleet.store.feeds import journal

    given = os.fspath(path)
    if "/" not in given and not Tuner.can_restore(given):
        try:
            record = get_job(given)._record()
        except JobNotFoundError:
            pass
        else:
            if not is_sweep(record):
                raise JobNotFoundError(f"job {given} is not a sweep")
            return record["root"], record["id"]
    journal.read_index(absolute(given))
    return absolute(given), None


def _latest(root: str, job_id: str | None) -> JobRecord:
    from fleet.store.jobs import sweep_runs

    return sweep_runs.latest(connection.current().get, root, job_id)


def _results(record: JobRecord) -> ResultGrid:
    return ResultGrid(record, connection.current(), functools.partial(_space, record))


def _space(record: JobRecord) -> Mapping[str, Any]:
    return _definition(record).space


def _definition(record: JobRecord) -> Definition:
    from fleet.store.jobs import sweep_runs

    sweep_runs.require_definition(record)
    data = open_storage(record["home"]).get(layout.sweep_definition(record["id"]))
    try:
        definition: Definition = pickles.loads(data)[0]
    except Exception as error:
        raise FleetError(
            f"the sweep's space, searcher and callbacks cannot be loaded here ({type(error).__name__}: {error}). "
            f"They were pickled by Python {record['spec']['sweep']['python']}, and need the modules they came from"
        ) from error
    return definition


def _ran_to_its_end(record: JobRecord) -> bool:
    return record["state"] == "succeeded" or _error_type(record) == "NoTrialSucceededError"


def _error_type(record: JobRecord) -> str | None:
    return record["error"]["type"] if record["error"] else None


def _error_of(record: JobRecord) -> TuneError:
    cause = (
        record["error"] and describe({**record["error"], "node": None}).replace("the job failed", "failed", 1).strip()
    )
    advice = f"Results so far are kept, and Tuner.restore({record['root']!r}, trainable) takes it up again."
    return TuneError(f"{record['id']} {cause or 'was cancelled'}\n{advice}")
