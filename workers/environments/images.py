"""Gets a job's image onto the node: the digest that the job is pinned to, and only if the job may read it."""

import contextlib
import functools
import hashlib
import json
import os
import re
import shlex
import stat
import time
from collections.abc import Mapping
from pathlib import Path

from fleet.model import events, images
from fleet.model.images import ImageFile, RegistryImage
from fleet.system import files
from workers.attempt.context import AttemptContext
from workers.environments import build_folders, containers, registries
from workers.environments.commands import Runner
from workers.environments.views import View
from workers.errors import SetupError

_VARIABLES_SCRIPT = ".singularity.d/env/10-docker2singularity.sh"
_EXPORT = re.compile(r"""(?m)^export (\w+)="\$\{\1:-(".*\\\\.*")\}"$""")


async def pin(ctx: AttemptContext, variables: Mapping[str, str]) -> str:
    """Return the job's digest. If it has none, the first node finds it, and tells the coordinator and its peers."""
    if ctx.plan.image_digest:
        return ctx.plan.image_digest
    if ctx.node_rank > 0:
        return (await ctx.peer_messages.gather("image", 1))[0]
    image = images.parse(ctx.spec.image or "")
    if isinstance(image, ImageFile):
        digest = await ctx.node.in_thread(lambda: _file_digest(ctx, image))
    else:
        login = registries.login_from(variables)
        digest = await ctx.node.in_thread(lambda: registries.resolve(image, image.digest, login))
    ctx.send(events.ImageResolved(*ctx.ids, ctx.ranks[0], digest))
    if len(ctx.nodes) > 1:
        ctx.peer_messages.post("image", 0, digest)
    if ctx.spec.sweep:  # Its trials reach the coordinator by another way, and must not get there first.
        await ctx.node.writer.drained()
    return digest


async def fetch(ctx: AttemptContext, digest: str, variables: Mapping[str, str], stack: contextlib.ExitStack) -> Path:
    """Return the image's entry in the cache, where it stays at least until the stack is closed."""
    node, image, cache = ctx.node, images.parse(ctx.spec.image or ""), ctx.node.containers.images
    entry, login = cache.entry(image.origin, digest), registries.login_from(variables)
    cache.hold(entry, stack)
    # A login that has read this digest once is not checked again, so a restart does not depend on the registry.
    permit = entry / f"permit-{hashlib.sha256(json.dumps([entry.name, login]).encode()).hexdigest()}"
    if isinstance(image, RegistryImage) and not permit.exists():
        await node.in_thread(lambda: registries.resolve(image, digest, login))
    if not cache.has(entry):
        if cache.is_being_pulled(entry):
            ctx.note(f"{node.name} is waiting for its pull of {ctx.spec.image}, which is under way")
        await cache.fill(entry, functools.partial(_pull, ctx, image, digest, login, entry))
    permit.touch()
    return entry


async def _pull(
    ctx: AttemptContext, image: RegistryImage | ImageFile, digest: str, login: registries.Login, entry: Path
) -> None:
    node, began = ctx.node, time.monotonic()
    ctx.note(f"pulling {ctx.spec.image} on {node.name}")
    program, variables = containers.apptainer()
    (scratch := entry / "scratch").mkdir()
    # With a home of its own, Apptainer finds no login but the job's.
    variables |= {"HOME": str(scratch), "APPTAINER_CONFIGDIR": str(scratch), "APPTAINER_TMPDIR": str(scratch)}
    options = ["--userns", "--sandbox", "--fix-perms", "--disable-cache"]
    if isinstance(image, RegistryImage):
        source = f"docker://{image.origin}@{digest}"
        variables |= dict(zip(registries.LOGIN_VARIABLES, login, strict=True)) if login else {}
        options += ["--no-https"] if registries.uses_plain_http(image) else []
    else:
        source = image.origin
        await node.in_thread(lambda: _require_unchanged(ctx, image, digest))
    command = [program, "--quiet", "build", *options, str(entry / containers.ROOT), source]
    # As root, Apptainer would keep the files' owners, and a container's one user could then not read them all.
    runner = Runner(ctx, variables, View(unprivileged=True))
    await runner.check(command, f"{node.name} cannot pull {source}", doing=f"pulling {source}")
    if isinstance(image, ImageFile):
        await node.in_thread(lambda: _require_unchanged(ctx, image, digest))
    await node.in_thread(lambda: build_folders.remove(scratch))
    _mend_quoting(entry / containers.ROOT / _VARIABLES_SCRIPT)
    ctx.note(f"{node.name} has the image after {time.monotonic() - began:.0f} s")


def _mend_quoting(script: Path) -> None:
    """Apptainer quotes the image's ENV twice. A $ would be expanded, and one backtick would lose every variable."""

    def mended(line: re.Match[str]) -> str:
        try:
            value = re.sub(r"""\\([\\"`$])""", r"\1", json.loads(line[2]))
        except ValueError:
            return line[0]
        return f"export {line[1]}={shlex.quote(value)}"

    if script.is_file() and os.path.realpath(script).startswith(f"{os.path.realpath(script.parents[2])}/"):
        script.write_bytes(os.fsencode(_EXPORT.sub(mended, os.fsdecode(script.read_bytes()))))


def _require_unchanged(ctx: AttemptContext, image: ImageFile, digest: str) -> None:
    if _file_digest(ctx, image) != digest:
        raise SetupError(f"{image.path} on {ctx.node.name} is not the file that the job is pinned to", local=True)


def _file_digest(ctx: AttemptContext, image: ImageFile) -> str:
    try:
        status = os.stat(image.path)
        if stat.S_ISREG(status.st_mode):
            return _hash(image.path, status.st_ino, status.st_size, status.st_ctime_ns)
        problem = "it is not a file"
    except OSError as error:
        problem = str(error.strerror)
    raise SetupError(f"{ctx.node.name} cannot read the image {image.path}: {problem}", local=True)


@functools.lru_cache(maxsize=256)
def _hash(path: str, *version: int) -> str:
    return f"sha256:{files.sha256(Path(path))}"
