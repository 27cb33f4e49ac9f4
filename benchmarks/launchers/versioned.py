"""A warm fleet of one node whose coordinator, worker and client all run the code in one folder."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from benchmarks.workload import RANKS, ROOT, Workload, check
from tests.harness import Cluster, release


class VersionedFleet(contextlib.ExitStack):
    def __init__(self, folder: Path, storage: str, variables: Mapping[str, str], *, code: Path | None) -> None:
        """With no `code`, it runs the previous release."""
        super().__init__()
        self._folder, self._storage, self._variables, self._code = folder, storage, variables, code

    def __enter__(self) -> Self:
        # Both get the variable, so that neither has a shorter search for modules.
        code = {"PYTHONPATH": str(self._code)} if self._code else release.install(self._folder / "release")
        with contextlib.ExitStack() as stack:
            self.cluster = stack.enter_context(Cluster(self._folder, self._storage, **self._variables, **code))
            self.cluster.start("node")
            self._client = stack.enter_context(
                subprocess.Popen(
                    [sys.executable, "-P", Path(__file__).with_name("client.py")],
                    env={**os.environ, **self.cluster.env},
                    cwd=ROOT / "benchmarks/workloads",
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            stack.callback(self._client.kill)
            version, file = self._answer()
            check(Path(file).is_relative_to(code["PYTHONPATH"]), f"the client runs {file}")
            check(self.cluster.nodes()["node"]["info"]["fleet"] == version, f"the worker is not of version {version}")
            self.push(stack.pop_all())
        return self

    @contextlib.contextmanager
    def running(self, workload: Workload, **options: object) -> Iterator[float]:
        """Submit the workload and, after the block, wait for it to succeed. Gives the time of its submission."""
        request = [workload.command("fleet"), {"workers": RANKS, **options}]
        print(json.dumps(request), file=self._client.stdin, flush=True)
        yield self._answer()
        self.last_job_id, state = self._answer()
        check(state == "succeeded", f"the job did not succeed: {state}")

    def _answer(self) -> Any:
        assert self._client.stdout
        check(line := self._client.stdout.readline(), "the client has exited")
        return json.loads(line)
