"""Objects in storage that stand for work in progress, and are written again for as long as it lasts."""

import contextlib
import random
import threading
import time
from collections.abc import Callable, Iterator

from fleet.model.errors import StorageError
from fleet.store.objects.storage import Storage

LEASE_S = 60.0
"""A lease that has not been renewed for this long was left by a process that died."""


@contextlib.contextmanager
def renewed(storage: Storage, key: str, data: bytes = b"", lease_s: float = LEASE_S) -> Iterator[Callable[[], None]]:
    """Store the object and keep renewing it. Yields a check, which raises once half a lease has passed unrenewed."""
    renewed_at, lapsed, over = time.time(), threading.Event(), threading.Event()

    def check() -> None:
        if time.time() - renewed_at > lease_s / 2:
            lapsed.set()
        if lapsed.is_set():
            raise StorageError(f"lost touch with {storage.url}, so it is not safe to go on; run the command again")

    def renew() -> None:
        nonlocal renewed_at
        while not over.wait(min(lease_s, LEASE_S) / 10):
            with contextlib.suppress(StorageError):
                began = time.time()
                storage.put(key, data)
                check()
                renewed_at = began

    storage.put(key, data)
    (renewer := threading.Thread(target=renew, daemon=True)).start()
    try:
        yield check
    finally:
        over.set()
        renewer.join()
        with contextlib.suppress(StorageError):
            storage.delete(key)


@contextlib.contextmanager
def lock(storage: Storage, folder: str, token: str) -> Iterator[Callable[[], None]]:
    """Wait until this is the folder's only lease. Each contender writes and then lists, so one sees the other."""
    pause_s = 0.05
    while True:
        with renewed(storage, f"{folder}/{token}") as check:
            others = storage.describe_folder(folder)
            own = others.pop(token, None)
            if own and all(own.modified - other.modified > LEASE_S for other in others.values()):
                yield check
                return
        time.sleep(random.SystemRandom().uniform(0, pause_s := min(2 * pause_s, 5.0)))
