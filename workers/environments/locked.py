"""Gives a job its project's locked environment, in two parts.

The dependencies are built once per lock file, and every job with that file shares them and their fork server. The
project's own packages are taken out of that environment. Each attempt gets them as editable installs of its own folder.
"""

import contextlib
import functools
import itertools
import json
import os
import shutil
import urllib.parse
from collections.abc import AsyncIterator
from pathlib import Path

from fleet.system import files
from workers.attempt.workspace import Workspace
from workers.child import startup
from workers.environments import build_folders, virtualenvs
from workers.environments.commands import Runner
from workers.environments.package_managers import Conda, PackageManager, Uv
from workers.errors import SetupError

_ADD_PROJECT = "import os, site; {0!r} in os.environ and site.addsitedir(os.environ[{0!r}])\n"
_NAME_THE_SOURCE = (".pth", ".py", ".json")
_LEFT_BY_BUILDS = ("__pycache__", "build")
_JOBS_REMEMBERED = 1024

_fingerprints: dict[tuple[str, str | None], list[object]] = {}


async def prepare(runner: Runner, workspace: Workspace, base: str | None) -> tuple[Path, dict[str, str]]:
    """Return the environment's folder, and the variables that select it. `base` is the interpreter for uv to use."""
    ctx = runner.ctx
    manager = Uv(runner) if ctx.spec.uv else Conda(runner)
    inputs = await _fingerprint(runner, workspace, manager)

    async def build(folder: Path) -> dict[str, list[str]]:
        ctx.note(f"building the job's environment with {manager.program} on {ctx.node.name}, in {folder}")
        async with _source(runner, workspace) as source:
            await manager.create(source, folder, base)
            if not ctx.spec.code and await ctx.node.in_thread(lambda: manager.fingerprint(source)) != inputs:
                raise SetupError("the project's lock or settings changed while the job needed them; submit it again")
            if own := _own_packages(folder, source):
                await manager.pip(str(folder / "bin/python"), source, "uninstall", list(own))
                hook = virtualenvs.site_packages(folder) / "fleet-project.pth"
                hook.write_text(_ADD_PROJECT.format(startup.PROJECT_VARIABLE))
        return {"projects": list(own.values()), "packages": _packages(folder)}

    # An environment that a job has installed into may still be in use, so the next one gets another folder.
    for edition in itertools.count():
        folder = build_folders.named(ctx, [inputs, base, edition], f"{manager.program}-")
        built = await build_folders.build_once(ctx, folder, functools.partial(build, folder))
        if built["packages"] == await ctx.node.in_thread(functools.partial(_packages, folder)):
            break
        if ctx.node_rank == 0:
            ctx.note(f"{folder} is not used, since a job has changed the packages in it")
    variables = await manager.activation(folder, dict(runner.variables))
    if projects := built["projects"]:
        variables[startup.PROJECT_VARIABLE] = str(await _install(runner, workspace, manager, folder, projects))
    return folder, variables


async def _fingerprint(runner: Runner, workspace: Workspace, manager: PackageManager) -> list[object]:
    """That of the files which the job began with. Before a restart, the job or its user may have written others."""
    ctx = runner.ctx
    key = ctx.job_id, ctx.spec.code
    if ctx.number == 1:
        _fingerprints[key] = await ctx.node.in_thread(lambda: manager.fingerprint(workspace.source))
    elif key not in _fingerprints:
        async with _source(runner, workspace) as source:
            _fingerprints[key] = await ctx.node.in_thread(lambda: manager.fingerprint(source))
    found = _fingerprints[key]
    if len(_fingerprints) > _JOBS_REMEMBERED:
        del _fingerprints[next(iter(_fingerprints))]
    return found


def _packages(environment: Path) -> list[str]:
    records = ("lib/python*/site-packages/*-info", "conda-meta/*.json")
    return sorted({path.name for pattern in records for path in environment.glob(pattern)})


async def _install(
    runner: Runner, workspace: Workspace, manager: PackageManager, environment: Path, projects: list[str]
) -> Path:
    """Build the project's packages once per version of the code, and point a copy at this attempt's folder."""
    ctx = runner.ctx
    folder = build_folders.named(ctx, [environment.name, ctx.spec.code or str(workspace.source)], "project-")

    async def build() -> str:
        async with _source(runner, workspace) as source:
            before = await ctx.node.in_thread(lambda: set(files.walk(source)) if ctx.spec.code else None)
            editable = [word for path in projects for word in ("--editable", os.path.normpath(source / path))]
            options = ["--no-deps", "--target", str(folder / "packages")]
            await manager.pip(str(environment / "bin/python"), source, "install", [*options, *editable])
            if before is not None:
                await ctx.node.in_thread(lambda: _keep_generated(source, before, folder / "generated"))
            return str(source)

    built_in = await build_folders.build_once(ctx, folder, build)
    await ctx.node.in_thread(lambda: _relocate(folder, built_in, workspace.source, ctx.folder / "project"))
    return ctx.folder / "project"


@contextlib.asynccontextmanager
async def _source(runner: Runner, workspace: Workspace) -> AsyncIterator[Path]:
    """The code as it was submitted. The working folder may hold outputs by now, which can confuse a build."""
    ctx = runner.ctx
    if not ctx.spec.code:
        yield Path(os.path.realpath(workspace.source))
        return
    source = Path(os.path.realpath(ctx.folder)) / "source"
    await build_folders.to_the_end(ctx.node.in_thread(lambda: workspace.unpack(source)))
    yield source
    await ctx.node.in_thread(lambda: build_folders.remove(source))


def _own_packages(environment: Path, source: Path) -> dict[str, str]:
    """The packages that were installed from folders within the source, and those folders."""
    found = {}
    for record in environment.glob("lib/python*/site-packages/*.dist-info/direct_url.json"):
        origin = json.loads(record.read_text())
        path = Path(urllib.parse.unquote(urllib.parse.urlsplit(origin["url"]).path))
        if "dir_info" in origin and path.is_relative_to(source):
            found[record.parent.name.partition("-")[0]] = str(path.relative_to(source))
    return found


def _keep_generated(source: Path, before: set[str], kept: Path) -> None:
    """An editable install leaves compiled extensions and files such as _version.py among the source."""
    for name in set(files.walk(source)) - before:
        if not any(part in _LEFT_BY_BUILDS or part.endswith(".egg-info") for part in Path(name).parts):
            (kept / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source / name, kept / name)


def _relocate(built: Path, old: str, source: Path, target: Path) -> None:
    for name in files.walk(built / "packages"):
        original, copy = built / "packages" / name, target / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        if original.suffix in _NAME_THE_SOURCE:
            copy.write_bytes(original.read_bytes().replace(os.fsencode(old), os.fsencode(source)))
            shutil.copymode(original, copy)
        elif original.suffix != ".pyc" and not files.link(original, copy):
            shutil.copy(original, copy)
    for name in files.walk(built / "generated") if (built / "generated").exists() else ():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(source / name) as temporary:  # A sweep's trials may share the folder.
            shutil.copy(built / "generated" / name, temporary)
