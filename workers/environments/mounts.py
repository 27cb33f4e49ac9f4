"""Checks a job's mounts against what the node has and allows, and makes their places in the working folder."""

import os
import shutil
from pathlib import Path

from fleet.model import mounts, nodes
from fleet.model.mounts import Mount
from workers.attempt.context import AttemptContext
from workers.errors import SetupError


def resolve(ctx: AttemptContext) -> list[Mount]:
    """Return the job's mounts with their sources' links followed. This blocks."""
    node, resolved = ctx.node, []
    allowed = node.settings.allowed_mounts or ({"/": True} if ctx.spec.submitter else {})
    roots = {os.path.realpath(root): writable for root, writable in allowed.items()}
    if missing := [mount.source for mount in ctx.spec.mounts if not os.path.exists(mount.source)]:
        node.on_loop(lambda: node.inventory.note_missing(missing))
        raise SetupError(f"{node.name} lacks the path {missing[0]}, which the job mounts", local=True)
    for mount in ctx.spec.mounts:
        source = os.path.realpath(mount.source)
        if why := mounts.why_refused(roots, source, read_only=mount.read_only):
            raise SetupError(f"{mount.source} leads to {source}, and {node.name} {why}", local=True)
        needed = [node.settings.home, node.sockets.ensure(), ctx.folder]
        for own in map(str, needed if source == os.path.realpath(mount.target) else [*needed, *_saved_in(ctx)]):
            if mounts.is_within(own, mount.target) and not mount.changes_nothing:
                raise SetupError(f"a mount at {mount.target} would cover {own}, which the job needs", local=True)
        if ctx.spec.image or not mount.changes_nothing:
            resolved.append(Mount(source, mount.target, mount.read_only))
    return resolved


def place(ctx: AttemptContext, resolved: list[Mount], folder: Path, *, private: bool) -> list[Mount]:
    """Return what the job's processes are to bind, with absolute targets. This blocks.

    A node without namespaces gets only jobs whose mounts a link can stand in for.
    """
    binds, links_only = [], nodes.NAMESPACES in ctx.node.info.lacks
    for mount in resolved:
        target, is_folder = Path(os.path.realpath(folder)) / mount.target, os.path.isdir(mount.source)
        if mount.in_working_folder and private:
            for above in reversed(Path(mount.target).parents[:-1]):
                _make_way(folder / above, keep_folder=True)
            _make_way(target, keep_folder=is_folder and not links_only)
        if mount.in_working_folder and not os.path.exists(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            if links_only and private and not mount.read_only:
                target.symlink_to(mount.source)
                continue
            target.mkdir(exist_ok=True) if is_folder else target.touch()
        if (mount.in_working_folder or not ctx.spec.image) and target.exists() and target.is_dir() != is_folder:
            raise SetupError(f"of {mount.source} and {mount.target}, one is a folder and the other is not", local=True)
        binds.append(Mount(mount.source, str(target), mount.read_only))
    return binds


def is_mounted(ctx: AttemptContext, path: Path) -> bool:
    """Whether a path, or the link that it is, leads into the job's mounted data. This blocks."""
    real = os.path.realpath(path)
    places = [each for mount in ctx.spec.mounts for each in (mount.source, mount.target) if each.startswith("/")]
    # The job's own folder may itself lie below a path that it mounts.
    is_own = mounts.is_within(real, os.path.realpath(ctx.folder))
    return not is_own and any(mounts.is_within(real, os.path.realpath(each)) for each in places)


def _saved_in(ctx: AttemptContext) -> list[str]:
    """The node's folders for the job's checkpoints, in which its ranks must see the same files as its worker."""
    spec = ctx.spec
    own = "" if spec.code or not spec.working_dir else os.path.join(spec.working_dir, spec.checkpoint_dir or "")
    return [os.path.normpath(path) for path in (ctx.plan.storage, ctx.plan.root, own) if path.startswith("/")]


def _make_way(path: Path, *, keep_folder: bool) -> None:
    """Remove what the job's code has brought at this path. The folder is a private copy, and no link is followed."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
    elif not keep_folder:
        shutil.rmtree(path)
