"""What the autoscaler needs of a provider, and what the providers share."""

import os
import subprocess
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from fleet.capacity.model import START_S, Listing
from fleet.model import credentials
from fleet.model.errors import FleetError
from fleet.system import processes


class ProviderError(FleetError):
    """A request has failed, and may yet have taken effect."""


class RefusedError(ProviderError):
    """The provider has answered that it will not do this."""


class Provider(Protocol):
    """Each call answers within `START_S`, or raises `ProviderError`. Several threads may call at once."""

    def start(self, name: str, worker_options: list[str]) -> None:
        """Ask for a machine that runs `fleet worker` with these options. From now on, it is listed by this name."""

    def machines(self) -> Listing:
        """The machines that may cost money. Those of other pools and fleets may be among them."""

    def stop(self, name: str) -> None:
        """Give the machine back. It may have gone already."""

    def clean_up(self, name: str) -> None:
        """Remove what a machine that has gone has left behind, without waiting."""


def run(
    what: str,
    command: Sequence[str],
    environment: Mapping[str, str],
    given: str = "",
    has_worked: Callable[[], bool] = bool,
) -> str:
    """Run a program, and return what it has printed. If it takes too long it is killed, unless it `has_worked`.

    Its output goes to files, since a process that it leaves in the background would keep a pipe open.
    """
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        try:
            process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=errors,
                start_new_session=True,
            )
        except OSError as error:
            raise RefusedError(f"cannot run {what}: {error.strerror}") from None
        try:
            process.communicate(given.encode(), START_S)
        except subprocess.TimeoutExpired:
            if has_worked():
                threading.Thread(target=process.wait, daemon=True).start()
                return ""
            processes.kill_group(process.pid)
            process.wait()
            raise ProviderError(f"{what} has not answered in {START_S:g} s") from None
        output.seek(0)
        errors.seek(0)
        if process.returncode == 0:
            return output.read().decode(errors="replace")
        said = " ".join((errors.read() or output.read()).decode(errors="replace").split())
    for value, name in credentials.values(os.environ).items():  # `fleet why` shows this to every user.
        said = said.replace(value, f"[{name}]") if len(value) >= 8 else said
    failure = RefusedError if process.returncode > 0 else ProviderError
    raise failure(f"{what} exited with {process.returncode}: {credentials.without_passwords(said)[-500:]}")
