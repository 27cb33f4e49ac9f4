"""What a job's environment needs of a node: programs such as Apptainer, and the paths that it mounts."""

from dataclasses import dataclass

from fleet.model import mounts, nodes
from fleet.model.mounts import Mount
from fleet.model.nodes import NodeInfo
from fleet.model.spec import JobSpec


@dataclass(frozen=True)
class NodeNeeds:
    tools: tuple[str, ...] = ()
    mounted: tuple[Mount, ...] = ()
    on_own_machine: bool = False
    """The job is on its user's local fleet, which allows any mount unless it has been given a list."""

    @classmethod
    def of(cls, spec: JobSpec) -> "NodeNeeds":
        mounted = tuple(spec.mounts)
        in_place = bool(spec.working_dir and not (spec.code or spec.trial))
        # A link can stand in for a writable mount in a private copy of the working folder.
        binds = [
            m for m in mounted if not (m.changes_nothing or (m.in_working_folder and not (m.read_only or in_place)))
        ]
        wanted = {
            nodes.APPTAINER: spec.image,
            nodes.NAMESPACES: spec.image or binds,
            nodes.UV: spec.uv,
            nodes.MICROMAMBA: spec.conda,
        }
        return cls(tuple(name for name in wanted if wanted[name]), mounted, bool(mounted and spec.submitter))

    @classmethod
    def of_driver(cls, spec: JobSpec) -> "NodeNeeds":
        return cls() if spec.driver_is_outside else cls.of(spec)

    def obstacle(self, info: NodeInfo) -> str | None:
        """Words that follow the node's name, if it cannot run the job."""
        for name in self.tools:
            if name in info.lacks:
                return f"lacks {name}"
        for mount in self.mounted:
            roots = None if self.on_own_machine and not info.mount_roots else info.mount_roots
            if roots is not None and (why := mounts.why_refused(roots, mount.source, read_only=mount.read_only)):
                return why
            if any(mounts.is_within(mount.source, path) for path in info.missing_paths):
                return f"lacks the path {mount.source}"
        return None
