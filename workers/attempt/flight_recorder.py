"""Reads torch's record of a rank's NCCL collectives, to tell a rank that is late from those that wait for it.

A stack cannot show that. NCCL's calls return at once, so a waiting rank blocks later, at a line such as `loss.item()`.
"""

import contextlib
import io
import os
import pickle
import time
from pathlib import Path
from typing import NoReturn

_PIPE_VARIABLE = "TORCH_NCCL_DEBUG_INFO_PIPE_FILE"
_DUMP_VARIABLES = ("TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
"""Newer releases of torch prefer the first. To each of these paths it adds the rank's number."""
_ANSWER_S = 3.0
"""torch looks at the pipe once a second."""


class FlightRecorder:
    """The methods block. They return whether the rank has an unfinished collective, or None if that is not known."""

    def __init__(self, folder: Path, rank: int, job: dict[str, str]) -> None:
        """`job` holds the rank's variables, in which its user may have chosen other paths."""
        dump = next(filter(None, map(job.get, _DUMP_VARIABLES)), f"{folder}/flight")
        self.variables = {
            _PIPE_VARIABLE: f"{folder}/flight",
            **dict.fromkeys(_DUMP_VARIABLES, dump),
            "TORCH_NCCL_TRACE_BUFFER_SIZE": "2000",
            "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
        }
        self._pipe = f"{job.get(_PIPE_VARIABLE, f'{folder}/flight')}{rank}.pipe"
        self._dump = Path(f"{dump}{rank}")
        self._seen = self._written_at()

    def ask(self) -> bool | None:
        """Have the live rank dump its record."""
        self._seen = self._written_at()
        try:
            with open(os.open(self._pipe, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as pipe:
                pipe.write(b"1\n")
        except OSError:  # The rank has no NCCL group.
            return None
        deadline = time.monotonic() + _ANSWER_S
        while (waiting := self.read_new()) is None and time.monotonic() < deadline:
            time.sleep(0.05)
        return waiting

    def read_new(self) -> bool | None:
        """Read a dump that has not been read yet. When one rank's collective times out, torch has all ranks dump."""
        if (written_at := self._written_at()) == self._seen:
            return None
        with contextlib.suppress(Exception):  # The file may be half-written, or anything else.
            entries = _PlainData(io.BytesIO(self._dump.read_bytes())).load().get("entries", [])
            self._seen = written_at
            return any(entry["state"] != "completed" and not entry["retired"] for entry in entries)
        return None

    def _written_at(self) -> int:
        with contextlib.suppress(OSError):
            return self._dump.stat().st_mtime_ns
        return 0


class _PlainData(pickle.Unpickler):
    """A dump is a pickle of dicts and lists, and the worker must run none of a job's code."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
