"""Committing a checkpoint in storage, which the coordinator does by writing its manifest."""

import contextlib
import json
from dataclasses import replace

from fleet.model import codec, layout, rank_files
from fleet.model.checkpoints import Contents, Manifest, Part
from fleet.model.errors import MissingObjectError, StorageError
from fleet.store.checkpoints import manifests, part_lists
from fleet.store.documents import Document
from fleet.store.objects import transfers
from fleet.store.objects.folder import Folder
from fleet.store.objects.storage import Storage
from fleet.store.objects.transfers import in_parallel


def publish(root: Storage, manifest: Manifest, parts: tuple[Part, ...] = ()) -> Contents:
    """Gather every rank's files into one folder that any tool can read, and commit it by writing the manifest.

    If `parts` are given, the manifest's files are theirs, and nothing is written unless they have every shard.
    """
    slot, record, contents = layout.slot(manifest.id), layout.manifest(manifest.id), Contents()
    try:
        if parts:
            merged, contents = rank_files.union(part_lists.with_files(root, manifest.id, parts))
            if contents.absent:
                return contents
            manifest = replace(manifest, files=merged)
        document = json.loads(codec.encode(manifest))
        _gather(root, document)
        problem = manifests.find_damage(root, document)
    except MissingObjectError as error:
        if root.exists(record):  # Another leader has done all this, and removed the parts.
            paths = (file["path"] for file in manifests.read(root, manifest.id)["files"])
            return Contents(has_rank_files=rank_files.any_owned(paths))
        problem = str(error)
    if problem:
        # A network file system can take a minute to show one host what another has written. But a Redis that has lost
        # its last writes also asks again for commits that retention has since replaced, and those files are gone.
        attempt = f"{layout.segment(manifest.job_id)}.{manifest.attempt}."
        replaced = any(name.startswith(attempt) and name > manifest.id for name in manifests.ids(root))
        raise StorageError(
            f"the coordinator does not see what the nodes stored in {layout.join(root.url, slot)}: {problem}; "
            "check that every host has this storage mounted",
            transient=isinstance(root, Folder) and not replaced,
        )
    if isinstance(root, Folder) and not manifest.files:
        root.make_folder(f"{slot}/{manifest.folder}")
    root.put(record, json.dumps(document).encode())
    if parts or manifest.ranks != [0]:
        with contextlib.suppress(StorageError):  # Parts that stay behind are deleted with the checkpoint.
            # These are `layout.PARTS`, and the first release's `.rankN`.
            left = [name for name in root.children(slot) if name.startswith(".rank")]
            in_parallel(lambda name: root.delete_folder(f"{slot}/{name}"), left)
    return contents


def _gather(root: Storage, manifest: Document) -> None:
    """Copy each file that is not at its final key there, and correct the manifest.

    Links give a file several names. In a folder they become hard links, and in a bucket they share a key.
    """
    slot, final_keys, copies = layout.slot(manifest["id"]), dict[str, str](), dict[str, str]()
    for file in manifest["files"]:
        source, key = file["key"], f"{manifest['folder']}/{file['path']}"
        first = final_keys.setdefault(source, key)
        file["key"] = key if isinstance(root, Folder) else first
        if file["key"] != source:
            copies[file["key"]] = source
    if taken := copies.keys() & final_keys.keys():  # The names were compared without a part that came later.
        raise StorageError(f"{min(taken)} in {layout.join(root.url, slot)} already holds another rank's file")
    in_parallel(lambda key: root.copy(f"{slot}/{copies[key]}", f"{slot}/{key}"), copies, transfers.SMALL_REQUESTS)
