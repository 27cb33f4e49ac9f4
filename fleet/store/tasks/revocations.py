"""Cancelling a job by its task's id, whether the job exists, waits as a message, or is a step not yet sent."""

from collections.abc import Sequence
from typing import Any

from fleet.model import codec, layout, limits
from fleet.model.events import Requested
from fleet.store.jobs import requests
from fleet.store.jobs.history import FINAL_RECORD
from fleet.store.objects.storage import Storage
from fleet.store.objects.transfers import in_parallel
from fleet.store.redis import keys

_PAGE = 256

# Every node and coordinator hears a broadcast, and only the first of them tells the leader. `fleet.store.jobs.inbox`
# looks for a job's id here when it adds the job, and the commit that finishes a job removes its id.
_REVOKE = """
local revoked, live, active, events = unpack(KEYS)
local now = redis.call('TIME')[1]
for at = 5, #KEYS do
    local id, event = ARGV[2 * at - 8], ARGV[2 * at - 7]
    local unfinished = redis.call('SISMEMBER', live, id) + redis.call('SISMEMBER', active, id) > 0
    if unfinished or redis.call('EXISTS', KEYS[at]) == 0 then
        if redis.call('ZADD', revoked, 'NX', now, id) == 1 and unfinished then
            redis.call('XADD', events, '*', 'e', event)
        end
    end
end
redis.call('ZREMRANGEBYRANK', revoked, 0, -ARGV[1] - 1)
"""


def revoke(redis: Any, ids: Sequence[object]) -> None:
    """Values that no job could have as its id are ignored. It is safe to repeat."""
    usable = [str(each) for each in ids if layout.is_id(each)]
    for start in range(0, len(usable), _PAGE):
        page = usable[start : start + _PAGE]
        names = [keys.REVOKED, keys.LIVE, keys.ACTIVE, keys.EVENTS, *map(keys.record, page)]
        pairs = [part for each in page for part in (each, codec.encode_event(Requested(each, "cancel")))]
        redis.eval(_REVOKE, len(names), *names, limits.REVOKED_IDS, *pairs)


def cancel(redis: Any, storage: Storage, job_id: str) -> None:
    """As `revoke`, for a cancellation that is acknowledged, and must therefore outlast what Redis loses."""
    revoke(redis, [job_id])
    if redis.exists(keys.record(job_id)):
        if redis.zscore(keys.REVOKED, job_id):
            requests.make(redis, lambda: storage, Requested(job_id, "cancel"))
    elif not storage.exists(layout.job(job_id, FINAL_RECORD)):
        storage.put(layout.revocation(job_id), job_id.encode())


def restore(redis: Any, storage: Storage) -> None:
    """Put back the stored cancellations. The archiver deletes each when its job has ended."""
    stored = in_parallel(storage.get, [layout.join(layout.REVOKED, name) for name in storage.keys(layout.REVOKED)])
    revoke(redis, [each.decode(errors="replace") for each in stored])
