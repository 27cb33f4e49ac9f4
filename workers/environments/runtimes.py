"""Chooses the files, variables and interpreter that a job runs with, and the server that its ranks are forked from."""

import contextlib
import os
import re
import sys
from dataclasses import dataclass, field, replace
from typing import Literal

from fleet.system.interpreter import is_same
from workers.attempt.context import AttemptContext
from workers.attempt.workspace import Workspace
from workers.child import startup
from workers.environments import mounts, virtualenvs
from workers.environments.commands import Runner
from workers.environments.views import View
from workers.errors import SetupError
from workers.node import run_as
from workers.node.fork_servers import ForkServer, PreloadError, ServerSpec

_VOLATILE = re.compile(r"FLEET_.*|(OLD)?PWD|SHLVL|_")
"""Variables that differ between attempts or shell commands, and that no import reads."""
_NO_PYTHON = "python"
"""Stands for the interpreter of an environment that has none."""


@dataclass(frozen=True)
class Runtime:
    python: str
    environment: dict[str, str]
    version: str | None
    """None for the submitter's own interpreter, which can load whatever it has pickled."""
    forks: bool
    own_server: bool = False
    lack: str = ""
    """Why Fleet's library cannot run ranks in the interpreter. A plain script can still be forked."""
    view: View = field(default_factory=View)


async def prepare(
    ctx: AttemptContext, workspace: Workspace, environment: dict[str, str], stack: contextlib.ExitStack
) -> Runtime:
    """The job's image and container are kept until the stack is closed."""
    spec = ctx.spec
    if spec.driver_is_outside and spec.has_own_packages:
        if spec.image:
            from workers.environments import images

            await images.pin(ctx, environment)
        return _of_the_worker(ctx, environment, View())
    view = View()
    if (spec.image or spec.mount) and not spec.driver_is_outside:
        view, environment = await _view(ctx, workspace, environment, stack)
    runner = Runner(ctx, environment, view)
    if spec.has_own_packages:
        runtime = await _with_own_packages(runner, workspace)
    elif spec.python or spec.pip or spec.preload:
        runtime = await _with_added_packages(runner)
    else:
        runtime = _of_the_worker(ctx, environment, view)
    if runtime.lack and (spec.function or spec.sweep or (spec.preload and not runtime.forks)):
        raise SetupError(
            f"{runtime.python} {view.where(ctx.node.name)} cannot run Fleet's library, since {runtime.lack}. "
            "Only a plain script without preload can do without it",
            local=not spec.has_own_packages,
        )
    if spec.mount or spec.uv or spec.conda:
        await ctx.node.in_thread(workspace.outputs.disregard_changes)
    return await _after_hook(ctx, workspace, runtime) if spec.startup_hook and not spec.driver_is_outside else runtime


def _of_the_worker(ctx: AttemptContext, environment: dict[str, str], view: View) -> Runtime:
    python = _default_python(ctx)
    ours = is_same(python, sys.executable)
    return Runtime(python, environment, "{}.{}".format(*sys.version_info) if ours else None, forks=ours, view=view)


async def _view(
    ctx: AttemptContext, workspace: Workspace, environment: dict[str, str], stack: contextlib.ExitStack
) -> tuple[View, dict[str, str]]:
    binds = await ctx.node.in_thread(
        lambda: mounts.place(ctx, mounts.resolve(ctx), workspace.folder, private=workspace.is_private)
    )
    (scratch := ctx.folder / "mounts").mkdir(exist_ok=True)
    if not ctx.spec.image:
        return View(binds=tuple(binds), scratch=str(scratch)), environment
    from workers.environments import image_views

    view, environment = await image_views.enter(ctx, binds, environment, stack)
    return replace(view, scratch=str(scratch)), environment


async def _with_added_packages(runner: Runner) -> Runtime:
    spec, environment = runner.ctx.spec, dict(runner.variables)
    python = await _chosen_python(runner) or _default_python(runner.ctx)
    if spec.pip:
        python = await virtualenvs.build(runner, python)
    if spec.python or spec.pip:  # Activate the environment, so that its packages' commands are found.
        environment = _with_path(environment, os.path.dirname(python))
    info = await virtualenvs.inspect(replace(runner, variables=environment), python)
    lack = "" if info.has_fleet else "it lacks this version of fleet-train"
    return Runtime(python, environment, info.version, info.has_fleet, own_server=True, lack=lack, view=runner.view)


async def _with_own_packages(runner: Runner, workspace: Workspace) -> Runtime:
    from workers.environments import lent_library, locked

    ctx, view, environment = runner.ctx, runner.view, dict(runner.variables)
    environment.pop(startup.PROJECT_VARIABLE, None)  # On the local fleet, a job that another submits has its variables.
    python = await _chosen_python(runner)
    if ctx.spec.uv or ctx.spec.conda:
        folder, selecting = await locked.prepare(runner, workspace, python)
        environment = _with_path(environment | selecting, str(folder / "bin"))
        if project := environment.get(startup.PROJECT_VARIABLE):
            environment = _with_path(environment, f"{project}/bin")
        python = view.which(folder / "bin/python", None)
    elif python is None:
        found = (view.which(name, environment.get("PATH")) for name in ("python", "python3"))
        python = await ctx.node.in_thread(lambda: next(filter(None, found), None))
    if python is None:
        if ctx.spec.pip:
            raise SetupError("pip: the job's image has no python on its PATH; name its interpreter with python")
        return Runtime(_NO_PYTHON, environment, None, forks=False, lack="there is none", view=view)
    if ctx.spec.pip:
        python = await virtualenvs.build(runner, python)
    if ctx.spec.pip or (ctx.spec.python and not ctx.spec.uv):
        environment = _with_path(environment, os.path.dirname(python))
    without_jobs_path = {name: value for name, value in environment.items() if name not in ctx.spec.env}
    loan = await lent_library.lend(replace(runner, variables=without_jobs_path), python)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, (environment.get("PYTHONPATH"), str(loan.folder))))
    forks = not loan.lack or (loan.forks and not ctx.spec.helpers)
    return Runtime(python, environment, loan.python_version, forks, own_server=True, lack=loan.lack, view=view)


async def _after_hook(ctx: AttemptContext, workspace: Workspace, runtime: Runtime) -> Runtime:
    from workers.environments import startup_hook

    before = None if runtime.python == _NO_PYTHON else runtime.python
    runner = Runner(ctx, runtime.environment, runtime.view)
    python, environment = await startup_hook.run(runner, workspace.source, before)
    if python is None or python == before:
        return replace(runtime, environment=environment)
    if ctx.node_rank == 0:
        why = f"{ctx.spec.startup_hook} has installed packages or chosen another Python"
        ctx.note(f"ranks start in fresh interpreters, which is slower: {why}. The keys pip, uv and conda avoid that")
    return replace(runtime, python=python, environment=environment, forks=False)


def _default_python(ctx: AttemptContext) -> str:
    return ctx.spec.submitter.python if ctx.spec.submitter else sys.executable


async def _chosen_python(runner: Runner) -> str | None:
    ctx = runner.ctx
    if not ctx.spec.python:
        return None
    wanted = os.path.expanduser(re.sub(r"^~(?=/)", lambda _: "~" + run_as.variables().get("USER", ""), ctx.spec.python))
    found = await ctx.node.in_thread(lambda: runner.view.which(wanted, runner.variables.get("PATH")))
    if found is None:
        problem = f"there is no interpreter {ctx.spec.python} {runner.view.where(ctx.node.name)}"
        raise SetupError(problem, local=not ctx.spec.image)
    return os.path.abspath(found)


def _with_path(environment: dict[str, str], folder: str) -> dict[str, str]:
    return {**environment, "PATH": os.pathsep.join([folder, environment.get("PATH", os.defpath)])}


async def server(ctx: AttemptContext, runtime: Runtime) -> ForkServer | None:
    fork_servers, function = ctx.node.fork_servers, ctx.spec.function
    lean = ctx.spec.sweep or (function and not function.torch and function.blob not in fork_servers.torch_users)
    kind: Literal["bare", "lean", "warm"] = "bare" if runtime.lack else "lean" if lean else "warm"
    if not runtime.own_server:
        return await fork_servers.warm(ServerSpec(kind))
    preload = () if ctx.is_driver else tuple(ctx.spec.preload)
    variables = dict(runtime.environment)
    for name in variables.keys() & {"PYTHONPATH", "PATH"}:
        # The server would take a relative entry from the worker's folder. Each rank adds those for itself.
        entries = filter(os.path.isabs, variables[name].split(os.pathsep))
        variables[name] = os.pathsep.join(each for each in entries if each != f"{ctx.folder}/project/bin")
    lasting = frozenset(item for item in variables.items() if not _VOLATILE.fullmatch(item[0]))
    try:
        return await fork_servers.warm(ServerSpec(kind, runtime.python, preload, lasting, runtime.view.container))
    except PreloadError as error:
        where = runtime.view.where(ctx.node.name)
        raise SetupError(f"{error}. It takes packages that are installed {where}", local=True) from None
