"""Decides which of the node's files and variables a job has inside its image."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import psutil

from fleet.model import nodes
from fleet.model.mounts import Mount, is_within
from fleet.system import processes
from workers.attempt.context import AttemptContext
from workers.environments import containers, images
from workers.environments.views import View
from workers.errors import SetupError

_OURS = "/.fleet"
_OF_THE_NODE = re.compile(
    r"PATH|HOME|SHELL|LANG(UAGE)?|LC_.*|LD_.*|PYTHON(?!UNBUFFERED|HASHSEED|FAULTHANDLER).*|VIRTUAL_ENV.*|_?CONDA.*"
    r"|MAMBA_.*|PYENV_.*|XDG_.*|BASH_.*|ENV|CC|CXX|[A-Z_]*FLAGS|CUDA_(HOME|PATH|ROOT)|C(PLUS)?_INCLUDE_PATH|CPATH"
    r"|LIBRARY_PATH|CMAKE_.*|(APPTAINER|SINGULARITY)(?!_DOCKER_).*"
)
"""Variables that describe the node's own software, which the image replaces."""
_OF_APPTAINER = re.compile(r"(APPTAINER|SINGULARITY)_.*|HOME|PWD|PS1|PROMPT_COMMAND|TERM|SHLVL|_|(?i:.*_proxy)")
_NAMES_A_FILE = re.compile(r"AWS_\w+_FILE|\w+_CA_BUNDLE|SSL_CERT_FILE|PIP_CERT")


async def enter(
    ctx: AttemptContext, mounted: list[Mount], variables: dict[str, str], stack: contextlib.ExitStack
) -> tuple[View, dict[str, str]]:
    """Return the view from inside the job's container, and the job's variables there."""
    node = ctx.node
    digest = await images.pin(ctx, variables)
    entry = await images.fetch(ctx, digest, variables, stack)
    if not any(os.path.lexists(entry / containers.ROOT / path) for path in ("bin/sh", "usr/bin/sh")):
        raise SetupError(f"the image {ctx.spec.image} has no /bin/sh, which keeps its container open")
    wanted = [name for name, used in ((nodes.UV, ctx.spec.uv), (nodes.MICROMAMBA, ctx.spec.conda)) if used]
    programs = {name: f"{_OURS}/bin/{name}" for name in wanted}
    spec, own_binds, variables = await node.in_thread(lambda: _describe(ctx, entry, mounted, programs, variables))
    container = await node.containers.open(spec, stack)
    view = View(container.identity, digest, tuple(own_binds), "", programs)
    return view, await node.in_thread(lambda: _variables(ctx, view, variables, container.variables))


def _describe(
    ctx: AttemptContext, entry: Path, mounted: list[Mount], programs: dict[str, str], variables: dict[str, str]
) -> tuple[containers.ContainerSpec, list[Mount], dict[str, str]]:
    """Also returns what each process is to bind for itself, since a container outlives an attempt's folder."""
    variables = variables if ctx.spec.confined_to else {**_aws_files(variables), **variables}
    binds = [*_same_paths(ctx, variables), Mount("/tmp", "/var/tmp")]
    binds += [Mount(shutil.which(name) or name, path, True) for name, path in programs.items()]
    own_binds = []
    for number, (mount, asked) in enumerate(zip(mounted, ctx.spec.mounts, strict=True)):
        if asked.in_working_folder:
            binds.append(replace(mount, target=f"{_OURS}/mounts/{number}"))
            own_binds.append(replace(mount, source=binds[-1].target))
        else:
            binds = [*(each for each in binds if each.target != mount.target), mount]
            if mount.read_only and _has_mounts_below(mount.source):  # Apptainer would leave those writable.
                own_binds.append(replace(mount, source=mount.target))
    binds.sort(key=lambda bind: bind.target)
    inodes = tuple((status.st_dev, status.st_ino) for status in (os.stat(bind.source) for bind in binds))
    has_gpus = any(ctx.plan.attempt.ranks[rank].gpus for rank in ctx.ranks)
    return containers.ContainerSpec(entry, tuple(binds), inodes, has_gpus), own_binds, variables


def _same_paths(ctx: AttemptContext, variables: dict[str, str]) -> list[Mount]:
    """What ranks share with their worker: its folders, storage that is a folder, and a local job's own folders."""
    node, spec = ctx.node, ctx.spec
    _home(ctx).mkdir(parents=True, exist_ok=True)
    shared = ["/tmp", tempfile.gettempdir(), str(node.sockets.ensure().parent), str(node.settings.home)]
    shared += [ctx.plan.storage, spec.storage_path or "", spec.working_dir or ""]
    if spec.submitter and not spec.code:
        shared += spec.function.import_path if spec.function else []
        shared += [os.path.dirname(word) for word in (spec.command or [])[:3] if word.endswith(".py")]
    readable = [os.path.join(processes.INSTALL_ROOT, name) for name in ("fleet", "workers")]
    for name, path in variables.items():
        if _NAMES_A_FILE.fullmatch(name) and os.path.isfile(path):  # A token is renewed by replacing its file.
            readable.append(os.path.dirname(path) if "TOKEN" in name else path)
    writable = _outermost(shared)
    read_only = [path for path in _outermost(readable) if not any(is_within(path, each) for each in writable)]
    return [Mount(path, path, path in read_only) for path in (*writable, *read_only)]


def _outermost(paths: Iterable[str]) -> list[str]:
    """Both spellings of a path with a link count, since the worker gives ranks either."""
    present = [path for path in paths if path.startswith("/") and os.path.exists(path)]
    found = {form(path) for path in present for form in (os.path.normpath, os.path.realpath)} - {"/"}
    return sorted(path for path in found if not any(is_within(path, other) for other in found - {path}))


def _has_mounts_below(folder: str) -> bool:
    return any(each.mountpoint.startswith(f"{folder}/") for each in psutil.disk_partitions(all=True))


def _aws_files(variables: dict[str, str]) -> dict[str, str]:
    """Ranks read datasets themselves, and the image's home is not the node's."""
    names = {"AWS_CONFIG_FILE": "config", "AWS_SHARED_CREDENTIALS_FILE": "credentials"}
    paths = {name: f"{variables.get('HOME')}/.aws/{file}" for name, file in names.items()}
    return {name: path for name, path in paths.items() if os.path.isfile(path)}


def _home(ctx: AttemptContext) -> Path:
    return ctx.node.settings.home / "image-home"


def _variables(ctx: AttemptContext, view: View, outside: dict[str, str], image: dict[str, str]) -> dict[str, str]:
    """The job's own variables win over the image's, and those over what the worker passes on."""
    own = {
        name: outside[name] for name in outside if name in (*ctx.spec.env, *ctx.spec.secrets) or name[:6] == "FLEET_"
    }

    def is_left_outside(name: str, value: str) -> bool:
        is_lost_path = value.startswith("/") and os.path.exists(value) and not view.on_node(value).exists()
        return bool(_OF_THE_NODE.fullmatch(name)) or is_lost_path

    inherited = {name: value for name, value in outside.items() if name not in own and not is_left_outside(name, value)}
    of_image = {name: value for name, value in image.items() if not _OF_APPTAINER.fullmatch(name)}
    # Python would otherwise import what any job had installed in the home that they share.
    variables = {**inherited, "HOME": str(_home(ctx)), "PYTHONNOUSERSITE": "1", **of_image, **own}
    if "LD_LIBRARY_PATH" in own:  # The driver's libraries are in the folder that Apptainer adds.
        variables["LD_LIBRARY_PATH"] += ":/.singularity.d/libs"
    return variables
