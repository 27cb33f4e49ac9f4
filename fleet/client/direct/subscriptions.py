"""Waking followers through pub/sub. A subscription lasts from one call to the next, so no news falls between them."""

import threading
import time
from typing import Any

from fleet.store.redis import keys

most = 128
"""Each holds a connection, and a process may have as few as 256 open files. Followers beyond these poll."""
_IDLE_S = 60.0


class _Subscription:
    def __init__(self, redis: Any) -> None:
        self.redis, self.pubsub = redis, redis.pubsub()
        self.idle_since: float | None = None


class Subscriptions:
    def __init__(self) -> None:
        self._open: dict[str, _Subscription] = {}
        self._lock = threading.RLock()  # The garbage collector may close a follower in a thread that holds it.

    def wait(self, redis: Any, follower: str, job_id: str, timeout_s: float) -> None:
        """Returns at once if it has only now subscribed, since earlier news would wake nobody."""
        if (held := self._open.get(follower)) and held.redis is not redis:  # A local fleet has restarted.
            self.close(follower)
        subscription, is_new = self._take(redis, follower)
        if subscription is None:
            time.sleep(timeout_s)
            return
        pubsub = subscription.pubsub
        try:
            if is_new:
                pubsub.subscribe(keys.wake(job_id))
                pubsub.get_message(timeout=5)
            elif pubsub.get_message(timeout=timeout_s):
                for _ in range(1000):
                    if not pubsub.get_message(timeout=0):
                        break
        except BaseException:
            self.close(follower)
            raise
        finally:
            with self._lock:
                subscription.idle_since = time.monotonic()
                if self._open.get(follower) is not subscription:
                    pubsub.close()

    def close(self, follower: str) -> None:
        """One that is being waited on is closed by the thread that waits."""
        with self._lock:
            if (subscription := self._open.pop(follower, None)) and subscription.idle_since is not None:
                subscription.pubsub.close()

    def _take(self, redis: Any, follower: str) -> tuple[_Subscription | None, bool]:
        with self._lock:
            if subscription := self._open.get(follower):
                is_free, subscription.idle_since = subscription.idle_since is not None, None
                return subscription if is_free else None, False
            for other, each in list(self._open.items()):
                if each.idle_since and time.monotonic() - each.idle_since > _IDLE_S:
                    self.close(other)
            if len(self._open) >= most:
                return None, False
            return self._open.setdefault(follower, _Subscription(redis)), True
