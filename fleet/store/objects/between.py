"""Copying an object from one storage to another, by the cheapest way that there is between the two."""

import os
from pathlib import Path

from fleet.model.errors import StorageError
from fleet.store.objects.folder import Folder
from fleet.store.objects.storage import Storage
from fleet.system import files


def copy(source: Storage, source_key: str, target: Storage, target_key: str) -> None:
    """Folders on one file system share the file, and buckets copy it within their server."""
    origin, destination = Path(source.url, source_key), Path(target.url, target_key)
    try:
        if isinstance(source, Folder) and isinstance(target, Folder):
            shared = os.path.commonpath([source.url, target.url])
            Folder(shared).copy(str(origin.relative_to(shared)), str(destination.relative_to(shared)))
        elif isinstance(source, Folder):
            target.put_file(target_key, origin)
        elif isinstance(target, Folder):
            files.make_folders(destination.parent, durable=True)
            source.get_file(source_key, destination)
            files.sync(destination)
            files.sync(destination.parent)
        else:
            from fleet.store.objects.s3 import Bucket

            assert isinstance(source, Bucket)
            assert isinstance(target, Bucket)
            target.copy_from(source, source_key, target_key)
    except OSError as error:
        raise StorageError(f"cannot copy {source_key} from {source.url} to {target.url}: {error}") from None
