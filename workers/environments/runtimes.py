"""Chooses the interpreter that a job runs in, and the server that its ranks are forked from."""

import os
import re
import shutil
import sys
from dataclasses import dataclass

from fleet.system.interpreter import is_same
from workers.attempt.context import AttemptContext
from workers.environments import virtualenvs
from workers.errors import SetupError
from workers.node import run_as
from workers.node.fork_servers import ForkServer, PreloadError, ServerSpec

_VOLATILE = re.compile(r"FLEET_.*|(OLD)?PWD|SHLVL|_")
"""Variables that differ between attempts or shell commands, and that no import reads."""


@dataclass(frozen=True)
class Runtime:
    python: str
    environment: dict[str, str]
    version: str | None
    """None for the submitter's own interpreter, which can load whatever it has pickled."""
    forks: bool
    own_server: bool = False
    has_fleet: bool = True


async def prepare(ctx: AttemptContext, environment: dict[str, str]) -> Runtime:
    spec = ctx.spec
    python = spec.submitter.python if spec.submitter else sys.executable
    if not (spec.python or spec.pip or spec.preload):
        ours = is_same(python, sys.executable)
        return Runtime(python, environment, "{}.{}".format(*sys.version_info) if ours else None, forks=ours)
    if spec.python:
        wanted = re.sub(r"^~(?=/)", lambda _: "~" + run_as.variables().get("USER", ""), spec.python)
        found = shutil.which(os.path.expanduser(wanted), path=environment.get("PATH"))
        if found is None:
            raise SetupError(f"there is no interpreter {spec.python} on {ctx.node.name}", local=True)
        python = os.path.abspath(found)
    if spec.pip:
        python = await ctx.node.in_thread(lambda: virtualenvs.build(ctx, python, environment))
    if spec.python or spec.pip:  # Activate the environment, so that its packages' commands are found.
        path = os.pathsep.join([os.path.dirname(python), environment.get("PATH", os.defpath)])
        environment = {**environment, "PATH": path}
    info = await ctx.node.in_thread(lambda: virtualenvs.inspect(python, environment))
    if not info.has_fleet and (spec.function or spec.sweep or spec.preload):
        raise SetupError(
            f"{python} on {ctx.node.name} lacks this version of fleet-train, which only a plain script without "
            "preload can do without",
            local=True,
        )
    return Runtime(python, environment, info.version, forks=info.has_fleet, own_server=True, has_fleet=info.has_fleet)


async def server(ctx: AttemptContext, runtime: Runtime) -> ForkServer | None:
    fork_servers, function = ctx.node.fork_servers, ctx.spec.function
    lean = ctx.spec.sweep or (function and not function.torch and function.blob not in fork_servers.torch_users)
    if not runtime.own_server:
        return await fork_servers.warm(ServerSpec("lean" if lean else "warm"))
    preload = () if ctx.is_driver else tuple(ctx.spec.preload)
    # The server would take a relative entry from the worker's folder. Each rank adds those for itself.
    path = filter(os.path.isabs, runtime.environment.get("PYTHONPATH", "").split(os.pathsep))
    variables = {**runtime.environment, "PYTHONPATH": os.pathsep.join(path)}
    lasting = frozenset(item for item in variables.items() if not _VOLATILE.fullmatch(item[0]))
    try:
        return await fork_servers.warm(ServerSpec("lean" if lean else "warm", runtime.python, preload, lasting))
    except PreloadError as error:
        raise SetupError(f"{error}. It takes packages that are installed on {ctx.node.name}", local=True) from None
