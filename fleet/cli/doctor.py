"""The commands that diagnose a fleet: `doctor` and `support-bundle`."""

import base64
import dataclasses
import os
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, BinaryIO, NoReturn

import typer
from typer import Argument, Option

from fleet.admin.doctor.findings import Finding, check_timeout
from fleet.cli.common import AsJson, print_json
from fleet.client import connection
from fleet.client.direct.backend import as_direct
from fleet.model.errors import FleetError
from fleet.system import server_login, terminal

Timeout = Annotated[float, Option(metavar="S", help="How long to wait for any one answer.")]


def doctor(
    timeout: Timeout = 30,
    as_json: AsJson = False,
    gpus: Annotated[
        bool, Option("--gpus", help="Also run NCCL on pairs of idle nodes, and name a slow or wrong one.")
    ] = False,
) -> None:
    """Check Redis, storage, the coordinators, the nodes and their GPUs, and run an all-reduce. Exits 1 on a failure."""
    check_timeout(timeout)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that its job is removed, as on Ctrl-C.
    found = []
    for finding in _findings(timeout, gpus):
        found.append(finding)
        if not as_json:
            state = "FAILED" if finding.state == "failed" else finding.state
            print(f"{state:<12} {terminal.cell(finding.check)}: {terminal.cell(finding.detail)}", flush=True)
            for label, value in (("fix", finding.fix), ("runbook", finding.runbook)):
                if value:
                    print(f"{'':<12} {label}: {terminal.cell(value)}", flush=True)
    counts = Counter(finding.state for finding in found)
    if as_json:
        print_json({"ok": not counts["failed"], "checks": list(map(dataclasses.asdict, found))})
    else:
        print("\n" + ", ".join(f"{state}: {counts[state]}" for state in ("ok", "warning", "not checked", "failed")))
    _exit(int(counts["failed"] > 0))


def support_bundle(
    file: Annotated[Path | None, Argument(metavar="[FILE]", help="Default: fleet-support-TIME.tar.gz")] = None,
    job: Annotated[list[str] | None, Option(metavar="ID", help="Add this job's status, story and log's end.")] = None,
    timeout: Timeout = 15,
) -> None:
    """Write one archive that describes the fleet, with secrets removed. It changes nothing in the fleet."""
    from fleet.admin.doctor import bundle

    file = file or Path(time.strftime("fleet-support-%Y%m%d-%H%M%S.tar.gz"))
    try:
        with open(file, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as target:
            try:
                missing = _write_bundle(job or [], timeout, target)
            except BaseException:
                file.unlink()
                raise
    except OSError as error:
        raise FleetError(f"cannot write {file}: {error.strerror}") from None
    for name, why in missing.items():
        print(f"left out {terminal.cell(name)}: {terminal.cell(why)}", file=sys.stderr)
    print(bundle.NOTICE, file=sys.stderr)
    print(file)
    _exit(0)


def _write_bundle(job_ids: list[str], timeout_s: float, target: BinaryIO) -> dict[str, str]:
    if login := server_login.current():
        from fleet.client import server_backend

        archive, missing = server_backend.operate(login, "support_bundle", job_ids=job_ids, timeout_s=timeout_s)
        target.write(base64.urlsafe_b64decode(archive))
        return dict(missing)
    from fleet.admin.doctor import bundle

    return bundle.make(as_direct(connection.current()), job_ids, timeout_s, target)


def _findings(timeout_s: float, gpus: bool) -> Iterable[Finding]:
    if login := server_login.current():
        from fleet.client import server_backend

        return [Finding(**each) for each in server_backend.operate(login, "doctor", timeout_s=timeout_s, gpus=gpus)]
    from fleet.admin.doctor.runner import CheckRunner

    return CheckRunner(as_direct(connection.current()), timeout_s, gpus=gpus).run()


def _exit(code: int) -> NoReturn:
    """Exit at once if a check timed out, since its thread or its locks would hold up an orderly exit."""
    if threading.active_count() > 1:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)
    raise typer.Exit(code)
