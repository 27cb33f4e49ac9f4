"""Tells the coordinator what the node lacks for jobs' environments: programs, user namespaces and paths to mount."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from typing import TYPE_CHECKING

from fleet.model import nodes
from fleet.model.nodes import NodeInfo
from workers.node import run_as
from workers.node.fork_servers import entry_point

if TYPE_CHECKING:
    from workers.node.context import Node

_PATHS_KEPT = 128


class Inventory:
    def __init__(self, node: "Node") -> None:
        self._node = node
        self._has_namespaces = _has_namespaces(str(node.folder))
        self._asked_for: list[str] = []
        """Paths that jobs have asked for in vain. The node looks for each until it appears."""

    def added_to(self, info: NodeInfo) -> NodeInfo:
        return replace(info, lacks=self._lacks(), mount_roots=self._node.settings.allowed_mounts)

    def note_missing(self, paths: list[str]) -> None:
        self._asked_for = list(dict.fromkeys([*self._asked_for, *paths]))[-_PATHS_KEPT:]
        roots = self._node.settings.allowed_mounts.keys() & self._node.info.missing_paths
        self._node.announce(missing_paths=sorted({*roots, *self._asked_for}))

    async def refresh(self) -> None:
        node = self._node
        paths = [*node.settings.allowed_mounts, *self._asked_for]
        lacks, present = await node.in_thread(lambda: (self._lacks(), set(filter(os.path.exists, paths))))
        self._asked_for = [path for path in self._asked_for if path not in present]
        missing = sorted({*node.settings.allowed_mounts, *self._asked_for} - present)
        if (lacks, missing) != (node.info.lacks, node.info.missing_paths) and not node.stopping:
            node.info = replace(node.info, lacks=lacks, missing_paths=missing)
            if node.info.warm:  # Until then the agent has an announcement to come, and may not have joined.
                node.announce()

    def _lacks(self) -> list[str]:
        programs = [name for name in nodes.PROGRAMS if shutil.which(name) is None]
        return programs if self._has_namespaces else [*programs, nodes.NAMESPACES]


def _has_namespaces(folder: str) -> bool:
    """Try a mount, since a kernel's setting, seccomp or AppArmor can each forbid one."""
    if sys.platform != "linux":
        return False
    view = json.dumps({"binds": [(folder, folder, True)], "scratch": folder})
    python, *arguments = entry_point(sys.executable, "namespaces", view)
    return not subprocess.run([python, "-I", "-S", *arguments], capture_output=True, **run_as.as_user()).returncode
