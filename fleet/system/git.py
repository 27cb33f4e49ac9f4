"""Running Git, which can hang: it may wait for a filter, a dead mount, or the remote of a partial clone."""

import os
import signal
import subprocess
from pathlib import Path

from fleet.system import processes

_OTHER_REPOSITORY = ("GIT_DIR", "GIT_INDEX_FILE", "GIT_WORK_TREE")
"""Git sets these inside its hooks."""


def run_git(repository: str | Path, *arguments: str, timeout_s: float) -> bytes:
    """Git's output. Raises OSError if Git is not installed, and otherwise as `subprocess.check_output` does."""
    with subprocess.Popen(
        ["git", "-C", str(repository), "-c", "core.fsmonitor=", *arguments],  # Git is to start no daemon.
        env={name: value for name, value in os.environ.items() if name not in _OTHER_REPOSITORY},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as git:
        try:
            output = git.communicate(timeout=timeout_s)[0]
        except BaseException:
            processes.send_signal(-git.pid, signal.SIGKILL)  # With any filter that it has started.
            raise
    if git.returncode:
        raise subprocess.CalledProcessError(git.returncode, git.args)
    return output
