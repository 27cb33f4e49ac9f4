"""The process that runs a sweep's policy."""

import contextlib
import os
import signal
from collections.abc import Callable
from typing import NoReturn

from fleet.client import driver_backend
from fleet.model import codec
from fleet.model.jobs import Job
from fleet.system import pickles, worker_calls
from fleet.train import link
from fleet.tune.engine.definition import Definition
from fleet.tune.runtime.driver import Driver

Prepare = Callable[[driver_backend.DriverBackend, Job], tuple[Job, Definition]]


class _Terminated(BaseException):
    pass


def serve(worker: link.Link, blob: str, prepare: Prepare | None = None) -> int:
    """Drive a sweep, and return the exit code. Its definition comes from `prepare`, or else from the file `blob`."""
    del os.environ[link.SOCKET_VARIABLE]  # Searchers and callbacks are not inside a training session.
    try:
        backend, job = driver_backend.current(), driver_backend.persistently(_job)
        if prepare:
            job, definition = prepare(backend, job)
        else:
            with open(blob, "rb") as file:
                (definition,) = pickles.load(file)
        _drive(Driver(backend, job, definition))
    except BaseException as error:  # Even sys.exit(0) in a callback, which would pass for the sweep's end.
        worker.fail(error, "setup")
        return 1
    return 0


def _drive(driver: Driver) -> None:
    signal.signal(signal.SIGTERM, _terminate)
    try:
        driver.run()
    except _Terminated:
        with contextlib.suppress(Exception):
            if _job().outcome:  # Otherwise it is the node that is leaving, and another driver goes on.
                driver.call_end_hooks()
        signal.raise_signal(signal.SIGTERM)
    except worker_calls.WorkerGoneError:  # The sweep has not ended: another driver will continue it.
        raise
    except BaseException:
        with contextlib.suppress(Exception):
            driver.call_end_hooks()
        raise
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    driver.call_end_hooks()


def _terminate(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    raise _Terminated


def _job() -> Job:
    return codec.from_document(Job, driver_backend.current().get(os.environ["FLEET_JOB_ID"]))
