"""The process that runs a sweep's policy."""

import contextlib
import logging
import os
import signal
from typing import NoReturn

from fleet.client import connection
from fleet.client.direct.backend import as_direct
from fleet.model import codec
from fleet.model.jobs import Job
from fleet.store.redis import address, keys
from fleet.system import pickles, processes
from fleet.train import link
from fleet.tune.runtime.driver import Driver


class _Terminated(BaseException):
    pass


def serve(worker: link.Link, blob: str, token: str) -> int:
    """Returns the exit code."""
    processes.keep_private()  # Its variables hold a Redis login.
    address.refusals.addHandler(logging.StreamHandler())
    del os.environ[link.SOCKET_VARIABLE]  # Searchers and callbacks are not inside a training session.
    try:
        with open(blob, "rb") as file:
            (definition,) = pickles.load(file)
        _drive(Driver(as_direct(connection.current()).redis(), _job(), token, definition))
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
    return codec.decode(Job, as_direct(connection.current()).redis().get(keys.record(os.environ["FLEET_JOB_ID"])))
