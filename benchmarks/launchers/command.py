"""Launchers that are one command: torchrun, a script by itself, and `fleet run` with no fleet running."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator, Mapping

from benchmarks.workload import RANKS, TIMEOUT_S, Workload, check
from fleet.local.local_fleet import LocalFleet
from fleet.system.settings import Settings
from tests.harness import Process
from tests.harness.cluster import FLEET


def torchrun(workload: Workload, max_failures: int = 0) -> contextlib.AbstractContextManager[None]:
    """Start the workload and, after the block, wait for it to succeed."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command += [f"--nproc-per-node={RANKS}", f"--max-restarts={max_failures}", *workload.command(None)]
    # Without this, restarted ranks find the dead ranks' addresses in the agent's store, and dial those.
    return _running(workload, command, {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"} if max_failures else {})


def standalone(workload: Workload, max_failures: int = 0) -> contextlib.AbstractContextManager[None]:
    """The same, for a workload that starts and replaces its own ranks."""
    variables = {"OMP_NUM_THREADS": "1", "RANK": "0", "WORLD_SIZE": str(RANKS), "MAX_FAILURES": str(max_failures)}
    return _running(workload, [sys.executable, *workload.command(None)], variables | {"RUST_LOG": "error"})


@contextlib.contextmanager
def cold_fleet(workload: Workload) -> Iterator[None]:
    """The same, on a local fleet that has never run before."""
    os.environ["FLEET_HOME"] = str(workload.folder / "home")
    settings = Settings.load()
    assert settings.redis_url is None, "another fleet is in use"
    try:
        with _running(workload, [*FLEET, "run", "--workers", str(RANKS), *workload.command("fleet")], {}):
            yield
    finally:
        outlived = LocalFleet(settings).stop()
    check(not outlived, "the local fleet was still running after `fleet run` had exited")


@contextlib.contextmanager
def _running(workload: Workload, command: list[str], variables: Mapping[str, str]) -> Iterator[None]:
    process = Process(command, workload.folder / "output", {**os.environ, **variables}, workload.folder).start()
    # A wait with a timeout polls, which would add up to 50 ms to the time of the exit.
    watchdog = threading.Timer(TIMEOUT_S, process.popen.terminate)
    watchdog.start()
    try:
        yield
        check(process.popen.wait() == 0, f"{' '.join(command)} failed")
    except Exception as error:
        error.add_note(process.output()[-4000:])
        raise
    finally:
        watchdog.cancel()
        process.stop()
