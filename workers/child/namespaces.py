"""Moves a new process into its job's container, and gives it the job's mounts.

The mounts exist only for that process and its descendants. The worker sees an empty folder in their place, so nothing
that it deletes or uploads can be mounted data. This module needs only the standard library of Python 3.10.
"""

import ctypes
import json
import os
import re
import sys
import warnings  # noqa: F401  # os.execvp imports it, and a container need not have this interpreter's files.
from typing import Any

VARIABLE_PREFIX = "FLEET_INSIDE_"
"""Hides an image's variables, such as LD_PRELOAD, from the worker's interpreter on the way into the container."""

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _MOVE, _RECURSIVE, _UNBINDABLE, _SLAVE = 1, 32, 1 << 12, 1 << 13, 1 << 14, 1 << 17, 1 << 19
_LOCKED_FLAGS = 2 | 4 | 8
"""nosuid, nodev and noexec, which a remount must repeat. statvfs gives them the same bits."""
_DETACH = 2
_NOBODY = 65534
_CAPABILITIES_V3 = 0x20080522


def main() -> None:
    """Run a command in a view. With no command, this only tests that the node allows it."""
    view, *command = sys.argv[1:]
    enter(json.loads(view))
    if command:
        hidden = {name: value for name, value in os.environ.items() if name.startswith(VARIABLE_PREFIX)}
        os.execve(command[0], command, {name.removeprefix(VARIABLE_PREFIX): hidden[name] for name in hidden})


def enter(view: dict[str, Any]) -> None:
    """The process must have a single thread, and must change its folder afterwards."""
    if view.get("container"):
        _join(*view["container"])
    if view.get("unprivileged") and os.geteuid() == 0:
        _new_user_namespace(_NOBODY, _NOBODY)
    if view.get("binds"):
        _bind_all(view["binds"], view["scratch"])


def _join(pid: int, identity: int) -> None:
    users, mounts, root = (os.open(f"/proc/{pid}/{name}", os.O_RDONLY) for name in ("ns/user", "ns/mnt", "root"))
    if os.fstat(mounts).st_ino != identity:
        raise ProcessLookupError("the job's container has stopped")
    _call("setns", users, _NEW_USERS)
    _call("setns", mounts, _NEW_MOUNTS)
    os.fchdir(root)
    os.chroot(".")
    for descriptor in (users, mounts, root):
        os.close(descriptor)


def _bind_all(binds: list[tuple[str, str, bool]], scratch: str) -> None:
    has_new_rights = _unshare()
    _mount(None, "/", _RECURSIVE | _SLAVE)  # The node's new mounts come in, and none goes out.
    copies: dict[int, str] = {}
    for source, target, _ in binds:
        if not os.path.exists(target):
            _make_mount_point(os.path.realpath(target), os.path.isdir(source), scratch, copies)
    # One mount's target may hide another's source.
    sources = [os.open(source, os.O_PATH) for source, _, _ in binds]
    for descriptor, (_, target, read_only) in zip(sources, binds, strict=True):
        _mount(f"/proc/self/fd/{descriptor}", target, _BIND | _RECURSIVE)
        os.close(descriptor)
        for point in _mount_points(os.path.realpath(target)) if read_only else ():
            _make_read_only(point)
    for folder in copies.values():
        _make_read_only(folder)  # A file that was created there would be lost.
    if has_new_rights:
        _call("capset", (ctypes.c_uint32 * 2)(_CAPABILITIES_V3, 0), (ctypes.c_uint32 * 6)())


def _unshare() -> bool:
    """Returns whether that took a user namespace, in which the process then has every capability."""
    try:
        _call("unshare", _NEW_MOUNTS)
    except PermissionError:
        _new_user_namespace(os.geteuid(), os.getegid())
        _call("unshare", _NEW_MOUNTS)
        return True
    return False


def _new_user_namespace(user: int, group: int) -> None:
    """The process seems to have these ids from now on. Its files are still those of its present user."""
    maps = {"setgroups": "deny", "uid_map": f"{user} {os.geteuid()} 1", "gid_map": f"{group} {os.getegid()} 1"}
    _call("unshare", _NEW_USERS)
    for name, text in maps.items():
        with open(f"/proc/self/{name}", "wb", 0) as file:
            file.write(text.encode())


def _make_mount_point(target: str, is_folder: bool, scratch: str, copies: dict[int, str]) -> None:
    """Where a job has no business writing, as in /, make it in a copy of that folder which only this process sees."""
    above = os.path.dirname(target)
    while not os.path.exists(above):
        above = os.path.dirname(above)
    if os.stat(above).st_dev not in copies and (above == "/" or not os.access(above, os.W_OK)):
        _replace_with_copy(above, scratch)
        copies[os.stat(above).st_dev] = above
    _create(target, is_folder)


def _replace_with_copy(folder: str, scratch: str) -> None:
    _call("mount", b"tmpfs", os.fsencode(scratch), b"tmpfs", ctypes.c_ulong(0), b"mode=755")
    _mount(None, scratch, _UNBINDABLE)
    for name in os.listdir(folder):
        original, copy = os.path.join(folder, name), os.path.join(scratch, name)
        if os.path.islink(original):
            os.symlink(os.readlink(original), copy)
        elif os.path.exists(original):
            _create(copy, os.path.isdir(original))
            _mount(original, copy, _BIND | _RECURSIVE)
    _mount(None, scratch, _SLAVE)
    if folder != "/":
        _mount(scratch, folder, _MOVE)
        return
    os.chdir(scratch)
    _call("pivot_root", b".", b".")
    _call("umount2", b".", _DETACH)
    os.chdir("/")


def _create(path: str, is_folder: bool) -> None:
    os.makedirs(path if is_folder else os.path.dirname(path), exist_ok=True)
    if not is_folder:
        os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o644))


def _mount_points(folder: str) -> list[str]:
    """The folder itself, and the mounts below it that are still in sight."""
    with open("/proc/self/mountinfo", "rb") as file:
        escaped = [line.split()[4] for line in file]
    points = (os.fsdecode(re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), each)) for each in escaped)
    return [folder, *(point for point in points if point.startswith(f"{folder}/") and os.path.exists(point))]


def _make_read_only(point: str) -> None:
    _mount(None, point, _REMOUNT | _BIND | _READ_ONLY | os.statvfs(point).f_flag & _LOCKED_FLAGS)


def _mount(source: str | None, target: str, flags: int) -> None:
    try:
        _call("mount", source and os.fsencode(source), os.fsencode(target), None, ctypes.c_ulong(flags), None)
    except OSError as error:
        raise OSError(error.errno, error.strerror, target) from None


def _call(name: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
