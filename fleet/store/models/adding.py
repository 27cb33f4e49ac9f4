"""Adding a version: copying the checkpoint, and then storing the record that gives the copy its number."""

import contextlib
import json
import os
import time

from fleet.model import layout, model_names
from fleet.model.errors import JobNotFoundError, NotAllowedError, StorageError
from fleet.store import documents, leases, users
from fleet.store.checkpoints import manifests
from fleet.store.documents import Document
from fleet.store.jobs.history import History
from fleet.store.models import copying, holds, versions
from fleet.store.models.versions import Version
from fleet.store.objects import transfers
from fleet.store.objects.storage import Storage

LOCKS = f"{layout.MODELS}/locks"


def add(
    history: History, transfer: transfers.Transfer, name: str, path: str, request_id: str, user: str | None
) -> Document:
    """Returns the version that this request has made, now or earlier. `transfer` waits out storage's failures."""
    model_names.check(name)
    storage, request, token = history.storage(), versions.digest(request_id), os.urandom(12).hex()
    earlier = versions.listed(storage, name)
    require_owner(storage, name, earlier)
    if done := _made_by(earlier, request):
        return versions.read(storage, done)
    source, manifest = copying.locate(path)
    with holds.hold(storage, token, manifest["id"]) as check_hold:
        with contextlib.suppress(JobNotFoundError):
            # The copy's manifest keeps the commit too, for a model that is made from this one.
            manifest["git"] = history.record(manifest["job_id"]).get("git")
        facts = {"job": manifest["job_id"] or None, "checkpoint": manifest["id"], "metrics": manifest["metrics"]}
        facts |= {"git": manifest.get("git"), "size": sum(file["size"] for file in manifest["files"]), "added_by": user}

        def commit() -> Version:
            with leases.lock(storage, f"{LOCKS}/{versions.digest(name)}", token) as check_lock:
                earlier = versions.listed(storage, name)
                if done := _made_by(earlier, request):
                    return done
                require_owner(storage, name, earlier)
                number, owner = (earlier[-1].number + 1, versions.owner(storage, earlier)) if earlier else (1, user)
                model = {"name": name, "version": number, "owner": owner, "added_at": time.time(), **facts}
                record = json.dumps({"version": documents.VERSION, "model": model, "folder": manifest["folder"]})
                check_hold()
                check_lock()
                storage.put(key := versions.record_key(name, number, request, token), record.encode())
            return _confirm(storage, name, number, key)

        try:
            transfer.run(lambda: copying.copy(source, manifest, versions.root(storage), versions.checkpoint_id(token)))
        except BaseException:
            _discard(storage, token)
            raise
        try:
            # An outage is waited out between tries, and not within one, which would outlast its lock.
            version = transfer.run(lambda: transfers.outside_transfer(commit))
        except NotAllowedError:  # After any other error the record may be there, so the copy is left to `gc`.
            _discard(storage, token)
            raise
        if version.token != token:
            _discard(storage, token)
    return transfer.run(lambda: versions.read(storage, version))


def require_owner(storage: Storage, name: str, earlier: list[Version]) -> None:
    if earlier and (caller := users.acting.get()):
        caller.require_owner(versions.owner(storage, earlier), f"the model name {name}")


def _made_by(earlier: list[Version], request: str) -> Version | None:
    made = (each for each in earlier if each.request == request)
    return next((each for each in made if each is versions.numbered(earlier, each.number)), None)


def _confirm(storage: Storage, name: str, number: int, key: str) -> Version:
    """A write that was stuck for longer than its lock lasts may find its number taken."""
    first = versions.numbered(versions.listed(storage, name), number)
    if first and first.key == key:
        return first
    if first:
        storage.delete(key)
    raise StorageError(f"{storage.url} was too slow to record {name}@{number}", transient=True)


def _discard(storage: Storage, token: str) -> None:
    """Delete this process's own copy, which no version names."""
    with contextlib.suppress(StorageError):  # `fleet gc` finds what is left.
        manifests.discard(versions.root(storage), versions.checkpoint_id(token))
