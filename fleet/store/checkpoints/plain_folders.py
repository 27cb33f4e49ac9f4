"""Lists a folder of files that has no manifest, such as downloaded weights, so that all of it can be copied."""

import os
import stat
from pathlib import Path

from fleet.model import rank_files
from fleet.model.errors import DamagedCheckpointError
from fleet.store.checkpoints import folder_details
from fleet.store.checkpoints.folder_details import Details
from fleet.store.objects.folder import Folder
from fleet.store.objects.storage import Storage
from fleet.system import files


def describe(storage: Storage) -> tuple[list[str], Details | None]:
    """The names of the files, and what copying them would lose, unless the folder has such details already."""
    details = Details(is_plain=True)
    if isinstance(storage, Folder):
        try:
            names = _walk(Path(storage.url), "", details, set()) if os.path.isdir(storage.url) else []
        except OSError as error:
            problem = "is a link that leads nowhere" if os.path.islink(error.filename) else "cannot be read"
            raise DamagedCheckpointError(f"{error.filename} {problem}: {error.strerror}") from None
    else:
        details.times = {name: int(found.modified * 1e9) for name, found in storage.describe_folder("").items()}
        names = sorted(details.times)
    details.times = {name: time_ns for name, time_ns in details.times.items() if rank_files.owner(name) is None}
    return names, None if folder_details.FILE in names else details


def _walk(top: Path, above: str, details: Details, entered: set[Path]) -> list[str]:
    """A link within the folder stays a link. What any other leads to is copied, since a node could not follow it."""
    names, real_top, here = [], top.resolve(), (top / above).resolve()
    if here in entered:
        raise DamagedCheckpointError(f"{top / above} is a link to a folder that holds it; remove the link")
    if not (children := sorted(name for name in os.listdir(here) if files.PARTIAL not in name)) and above:
        details.folders.append(above.removesuffix("/"))
    for name in (above + child for child in children):
        status, target = (top / name).stat(), (top / name).resolve()
        if (top / name).is_symlink() and stat.S_ISDIR(status.st_mode) and target.is_relative_to(real_top):
            details.links[name] = os.path.relpath(target, (real_top / name).parent)
        elif stat.S_ISDIR(status.st_mode):
            names += _walk(top, f"{name}/", details, entered | {here, *here.parents})
        elif stat.S_ISREG(status.st_mode):
            names.append(name)
            details.times[name] = status.st_mtime_ns
            details.executables += [name] if status.st_mode & stat.S_IXUSR else []
    return names
