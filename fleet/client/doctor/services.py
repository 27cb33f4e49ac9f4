"""Redis, storage and the coordinators."""

import time
from collections.abc import Iterator
from typing import Any

from fleet.client.doctor.findings import Finding, failed, ok, unchecked, warning
from fleet.client.doctor.nodes import some
from fleet.client.upkeep import _until
from fleet.model import codec, layout, limits
from fleet.model.events import Tick
from fleet.store import keys, presence, recovery
from fleet.store.address import MINIMUM_SERVER
from fleet.store.history import FINAL_RECORD
from fleet.store.ledger import LEASE_S
from fleet.store.storage import Storage, check

_FULL, _FILLING = 0.95, 0.8


def redis_server(redis: Any) -> Iterator[Finding]:
    """By INFO alone: managed servers, and users under an ACL, refuse CONFIG."""
    info = redis.info()
    version = str(info.get("valkey_version") or info["redis_version"])
    if int(version.partition(".")[0]) < MINIMUM_SERVER:
        yield failed("redis version", f"it is {version}", f"upgrade it to {MINIMUM_SERVER}.0 or newer", "redis-down")
    elif info.get("role") == "slave":
        fix = "point FLEET_REDIS_URL at the primary, or at the Sentinels"
        yield failed("redis version", f"{version}, but it is a replica, which takes no writes", fix, "redis-down")
    else:
        yield ok("redis version", version)
    for name, field, judge in (
        ("redis persistence", "aof_enabled", _persistence),
        ("redis eviction", "maxmemory_policy", _eviction),
        ("redis memory", "maxmemory", _memory),
    ):
        yield judge(name, info) if field in info else unchecked(name, f"this server's INFO has no {field}")


def _persistence(name: str, info: dict[str, Any]) -> Finding:
    if not info["aof_enabled"]:
        fix = "run CONFIG SET appendonly yes, and then put `appendonly yes` in redis.conf"
        return failed(name, "the AOF is off, so a restart of Redis forgets the queue", fix, "redis-down")
    for field, what in (("aof_last_write_status", "write"), ("aof_last_bgrewrite_status", "rewrite")):
        if info.get(field, "ok") != "ok":
            fix = "free space on Redis's disk, and see that it can write in its `dir`; its log has the cause"
            return failed(name, f"the last {what} of the AOF failed", fix, "full-disk")
    return ok(name, "the AOF is on, and its last write was good")


def _eviction(name: str, info: dict[str, Any]) -> Finding:
    if (policy := info["maxmemory_policy"]) == "noeviction":
        return ok(name, policy)
    fix = "run CONFIG SET maxmemory-policy noeviction, and put that in redis.conf"
    return failed(name, f"the policy is {policy}, so a full Redis would drop jobs silently", fix, "redis-down")


def _memory(name: str, info: dict[str, Any]) -> Finding:
    used, most = info["used_memory"], info["maxmemory"]
    if not most:
        return ok(name, f"{limits.size(used)} used, with no maxmemory")
    detail = f"{limits.size(used)} of {limits.size(most)} used"
    if used < _FILLING * most:
        return ok(name, detail)
    fix = "raise maxmemory; logs pile up in Redis while storage or the coordinator is away, so mend those first"
    return (warning if used < _FULL * most else failed)(name, detail, fix, "redis-down")


def storage(store: Storage, *, read_only: bool) -> Iterator[Finding]:
    began = time.monotonic()
    store.children("pools")
    if not read_only:
        check(store)
    did = "listed" if read_only else "listed, wrote, read back and deleted"
    yield ok("storage", f"{store.url}: {did} in {1000 * (time.monotonic() - began):.0f} ms")


def agreement(redis: Any, store: Storage) -> Iterator[Finding]:
    """Each of the two can lose everything and still answer."""
    newest = [job_id.decode() for job_id in redis.zrevrange(keys.RETIRED, 0, 2)]
    if lost := recovery.unrecovered(redis, store):
        fix = "run `fleet recover`, unless another fleet has the same FLEET_STORAGE; give each a prefix of its own"
        yield failed("jobs", f"storage has unfinished jobs that Redis has not: {some(lost)}", fix, "redis-down")
    elif gone := [job_id for job_id in newest if not store.exists(layout.job(job_id, FINAL_RECORD))]:
        yield failed("jobs", f"storage has lost jobs that it had: {some(gone)}", "restore it", "backup-restore")
    else:
        yield ok("jobs", "storage has none that Redis has lost, and has the latest that ended")


def leader(redis: Any, timeout_s: float, *, read_only: bool, local: bool) -> Iterator[Finding]:
    if not _until(lambda: redis.exists(keys.LEADER), min(timeout_s, LEASE_S)):
        fix = "start `fleet coordinator`; if one is running, its log says why it does not lead"
        yield failed("leader", "no coordinator leads", fix, "coordinator-failover")
        return
    if not (read_only or _answers(redis, timeout_s)):
        fix = "restart the coordinator that leads, so that a standby or its successor takes over"
        yield failed("leader", f"it has not acted on an event in {timeout_s:g} s", fix, "coordinator-failover")
        return
    found = presence.coordinators(redis)
    leading, standbys = (
        [f"{c['host']} (pid {c['pid']})" for c in found if c["leading"] == is_] for is_ in (True, False)
    )
    yield ok("leader", f"{''.join(leading) or 'a coordinator'} {'holds the lease' if read_only else 'answers'}")
    if standbys:
        yield ok("standbys", ", ".join(standbys))
    elif not local:
        fix = "start a second `fleet coordinator` on another host"
        yield warning(
            "standbys", "none, so no job starts or ends while the leader is away", fix, "coordinator-failover"
        )


def _answers(redis: Any, timeout_s: float) -> bool:
    """The event decides nothing, and the leader's cursor passes it only in a commit."""

    def position(entry: bytes | None) -> list[int]:
        return list(map(int, (entry or b"0-0").split(b"-")))

    sent = position(redis.xadd(keys.EVENTS, {"e": codec.encode_event(Tick(drained=False))}))
    return _until(lambda: position(redis.hget(keys.POSITION, "cursor")) >= sent, timeout_s)
