"""The errors that users see. Each message names a cause and, where there is one, a fix."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any


class FleetError(Exception):
    """Base of every error that Fleet raises on purpose."""


class SpecError(FleetError, ValueError):
    """What was asked for is not valid. Nothing was submitted."""


class FieldError(SpecError):
    """Each problem comes with the keys that lead to it, so that a file's reader can say on which line it is."""

    def __init__(self, problems: Sequence[tuple[tuple[Any, ...], str]]) -> None:
        super().__init__("; ".join(text for _, text in problems))
        self.problems = list(problems)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.problems,)


class ExperimentError(SpecError):
    """An experiment file does not fit its code. It shows only in a rank, and no retry would fare better."""


class UnavailableError(FleetError):
    """Redis, the server or the local fleet cannot be reached."""


class SignInError(FleetError):
    """A server does not know who is calling."""


class NotAllowedError(FleetError):
    """The caller's role does not allow this, or the job is another user's."""


class JobNotFoundError(FleetError, LookupError):
    """No job has this id or name."""


class StorageError(FleetError):
    """A folder or bucket failed. `transient` says whether the same request could succeed later."""

    def __init__(self, message: str, transient: bool = False, url: str = "") -> None:
        super().__init__(message)
        self.transient, self._url = transient, url

    def is_of_fleet(self, storage_url: str) -> bool:
        """Whether what failed is this fleet's storage, or a job's folder in it, and not a place that a user named."""
        return self._url == storage_url or self._url.startswith(f"{storage_url.rstrip('/')}/jobs/")


class MissingObjectError(StorageError):
    """Storage works, but has nothing under this key."""


class DamagedCheckpointError(StorageError):
    """A checkpoint's files differ from its manifest."""


class TransferCancelled(StorageError):
    """Whoever began a transfer has called it off."""


class JobFault(Exception):
    """The core has raised while deciding for one job. Its state may be half changed, and must be loaded again."""

    def __init__(self, job_id: str) -> None:
        super().__init__(job_id)
        self.job_id = job_id


@contextlib.contextmanager
def blaming(job_id: str) -> Iterator[None]:
    """Raise any error in the block as a `JobFault` of this job."""
    try:
        yield
    except JobFault:
        raise
    except Exception as error:
        raise JobFault(job_id) from error


class FormatError(FleetError):
    """Stored data was written in a format that this version does not know."""


class DataError(FleetError, ValueError):
    """A dataset cannot be read as it is."""


class TuneError(FleetError):
    """A sweep failed, or cannot do what was asked of it."""


class StaleJournalError(TuneError):
    """A sweep's journal is not as its driver read it: another driver has taken a step, or Redis has lost writes."""


class SessionMisuseError(FleetError):
    """Something that needs a training session was called outside one."""


class TrainingFailedError(FleetError, RuntimeError):
    """A job ended without succeeding."""


class WorkerGroupError(TrainingFailedError):
    """Ranks failed. `worker_failures` maps each failed rank to its exception, the root cause first."""

    def __init__(self, error_message: str, worker_failures: Mapping[int, BaseException]) -> None:
        super().__init__(error_message)
        self.worker_failures = dict(worker_failures)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.args[0], self.worker_failures)


class ControllerError(TrainingFailedError):
    """The job failed outside the training function: in set-up, in a callback or in storage."""

    def __init__(self, controller_failure: BaseException, message: str | None = None) -> None:
        super().__init__(message or f"{type(controller_failure).__name__}: {controller_failure}")
        self.controller_failure = controller_failure

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.controller_failure, self.args[0])


SENT_BY_SERVER: dict[type[FleetError], int] = {
    SpecError: 400,
    SignInError: 401,
    NotAllowedError: 403,
    JobNotFoundError: 404,
    MissingObjectError: 404,
    DamagedCheckpointError: 409,
    FormatError: 409,
    StorageError: 424,
    UnavailableError: 503,
    FleetError: 409,
}
"""The errors that keep their type through a server, each before its base, with its HTTP status."""
