"""Implements `--run-as`: the worker takes on another user's rights, and its children run as that user.

Ranks and specs name paths, and can swap any file of theirs for a link at any moment, so no check of a path would hold.
Instead the worker makes the user its effective one, and the kernel checks each of its reads and writes as it would the
job's. Root stays its real user, which is what keeps jobs from signalling it or looking into it. A child would inherit
that, so every process that the worker starts must be given `as_user` or `as_root`.
"""

import contextlib
import os
import pwd
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from fleet.model import layout
from fleet.model.errors import SpecError
from fleet.system import processes
from fleet.system.settings import Settings

_PROBE = "import importlib.util as i, sys; sys.path.insert(0, sys.argv[1]); import workers; i.find_spec('torch').origin"

_user: pwd.struct_passwd | None = None


def assume(settings: Settings) -> Settings:
    """Switch to the user, and return the new settings. Call this before any file, thread or child exists."""
    global _user
    processes.keep_private()
    if settings.run_as is None:
        return settings
    user = _find(settings.run_as)
    groups = os.getgrouplist(user.pw_name, user.pw_gid)
    _check_interpreter(user, groups)
    home = settings.home / f"as-{layout.segment(user.pw_name)}"
    try:
        _make(home, user)
        os.setgroups(groups)
        os.setresgid(0, user.pw_gid, 0)
        os.setresuid(0, user.pw_uid, 0)
        if not os.access(home, os.W_OK | os.X_OK, effective_ids=True):
            raise PermissionError("it cannot get there, or write there")
    except OSError as error:
        raise SpecError(
            f"--run-as: cannot make {home} a folder for {user.pw_name} ({error}); set FLEET_HOME to one that the user "
            "can enter, such as /var/lib/fleet"
        ) from None
    _user = user
    return replace(settings, home=home)


def variables() -> dict[str, str]:
    """Return the user's variables for children. The worker must not read a home folder that jobs can write."""
    return {"HOME": _user.pw_dir, "USER": _user.pw_name, "LOGNAME": _user.pw_name} if _user else {}


def as_user() -> dict[str, Any]:
    """Return the `subprocess` options that run a child as the jobs' user."""
    return {"user": _user.pw_uid, "group": _user.pw_gid} if _user else {}


def as_root() -> dict[str, Any]:
    return {"user": 0, "group": 0} if _user else {}


@contextlib.contextmanager
def own_files() -> Iterator[None]:
    """Give this thread, and any that it starts, root's access to files such as a TLS key. Do not `await` inside."""
    if _user is None:
        yield
        return
    before = processes.libc().setfsuid(0)
    try:
        yield
    finally:
        processes.libc().setfsuid(before)


def _find(name: str) -> pwd.struct_passwd:
    try:
        user = pwd.getpwuid(int(name)) if name.isdecimal() else pwd.getpwnam(name)
    except (KeyError, OverflowError):
        raise SpecError(f"--run-as: there is no user {name!r} on this machine") from None
    if sys.platform != "linux" or os.getuid() != 0:
        raise SpecError(f"--run-as: only a worker that is started as root, on Linux, can run jobs as {name}")
    if user.pw_uid == 0:
        raise SpecError(f"--run-as: {name} is root, which would protect nothing; name another user")
    return user


def _check_interpreter(user: pwd.struct_passwd, groups: list[int]) -> None:
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", _PROBE, processes.INSTALL_ROOT],
            env={name: value for name, value in os.environ.items() if name.startswith(("PYTHON", "LD_"))},
            user=user.pw_uid,
            group=user.pw_gid,
            extra_groups=groups,
            capture_output=True,
            text=True,
        )
        problem = done.returncode and (done.stderr.strip().rpartition("\n")[2] or f"exit code {done.returncode}")
    except OSError as error:
        if error.filename is None:
            raise SpecError(f"--run-as: cannot become {user.pw_name}; it takes CAP_SETUID and CAP_SETGID") from None
        problem = str(error.strerror)
    if problem:
        raise SpecError(
            f"--run-as: {user.pw_name} cannot run {os.path.realpath(sys.executable)} with Fleet and torch ({problem}); "
            "install Python and them where every user can read them"
        )


def _make(home: Path, user: pwd.struct_passwd) -> None:
    """Create the user's folder. Ownership is changed only on a new folder, and never through a link."""
    home.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        home.mkdir(mode=0o700)
        folder = os.open(home, os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            os.fchown(folder, user.pw_uid, user.pw_gid)
        finally:
            os.close(folder)
