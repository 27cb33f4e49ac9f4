"""Checks Redis, storage and the coordinators."""

import json
import re
import time
from collections.abc import Iterator
from typing import Any

from redis import ResponseError

from fleet.admin.doctor.findings import Finding, failed, ok, unchecked, warning
from fleet.model import codec, layout, limits
from fleet.model.events import Tick
from fleet.store import ownership
from fleet.store.jobs import recovery
from fleet.store.jobs.history import FINAL_RECORD, redis_records
from fleet.store.objects.storage import Storage, check
from fleet.store.redis import keys, presence
from fleet.store.redis.address import MINIMUM_SERVER
from fleet.store.redis.leader_state import LEASE_S
from fleet.system.polling import wait_until
from fleet.system.terminal import abbreviate

_FULL, _FILLING = 0.95, 0.8
_GOOD_REPLICAS = "min_slaves_good_slaves"
"""INFO has this field only while min-replicas-to-write is in force."""
_HAS_STORAGE_TROUBLE = re.compile(rb'"storage_trouble": ?"[^"]')
_JOBS_SHOWN = 8


def redis_server(redis: Any, *, through_sentinel: bool = False) -> Iterator[Finding]:
    """Check the server's settings through INFO alone, since managed servers and ACLs refuse CONFIG."""
    info = redis.info()
    version = str(info.get("valkey_version") or info["redis_version"])
    if int(version.partition(".")[0]) < MINIMUM_SERVER:
        yield failed("redis version", f"it is {version}", f"upgrade it to {MINIMUM_SERVER}.0 or newer", "redis-down")
    elif info.get("role") == "slave":
        fix = "point FLEET_REDIS_URL at the primary, or at the Sentinels"
        yield failed("redis version", f"{version}, but it is a replica, which takes no writes", fix, "redis-down")
    else:
        yield ok("redis version", version)
    managed = _is_managed(redis, info)
    for name, field, judge in (
        ("redis persistence", "aof_enabled", _managed_persistence if managed else _persistence),
        ("redis eviction", "maxmemory_policy", _eviction),
        ("redis memory", "maxmemory", _memory),
    ):
        yield judge(name, info) if field in info else unchecked(name, f"this server's INFO has no {field}")
    if info.get("role") == "master" and (through_sentinel or info.get("connected_slaves") or _GOOD_REPLICAS in info):
        yield _replication("redis replication", info, managed=managed)


def takes_writes(info: dict[str, Any]) -> bool:
    full = 0 < info.get("maxmemory", 0) <= info["used_memory"] and info.get("maxmemory_policy") == "noeviction"
    cut_off = info.get("role") == "slave" or info.get(_GOOD_REPLICAS) == 0
    return not (full or cut_off) and info.get("aof_last_write_status", "ok") == "ok"


def _is_managed(redis: Any, info: dict[str, Any]) -> bool:
    """Whether a provider runs the server, so that the operator cannot change its settings. It then has no CONFIG."""
    if str(info.get("os")).startswith("Amazon") or info.get("config_file") == "-":
        return True
    try:
        # By its first word alone, redis-py would parse the reply, and fail on a command that is absent.
        return bool(redis.execute_command("COMMAND INFO", "config") == [None])
    except ResponseError as error:
        return "unknown command" in str(error)


def _replication(name: str, info: dict[str, Any], *, managed: bool) -> Finding:
    if _GOOD_REPLICAS not in info:
        detail = "min-replicas-to-write is off, so a primary that is cut off takes writes that a failover then loses"
        if managed:
            return warning(name, detail, "if the provider offers that setting, use it, with two replicas", "redis-down")
        fix = "run two replicas, and give all three servers `min-replicas-to-write 1` and `min-replicas-max-lag 2`"
        return failed(name, detail, fix, "redis-down")
    if not (good := info[_GOOD_REPLICAS]):
        fix = "bring the replicas, or the network to them, back; a single server must not have min-replicas-to-write"
        return failed(name, "no replica is in touch with the primary, so it takes no writes", fix, "redis-down")
    if good == 1:
        fix = "bring a second replica back, or add one"
        return warning(name, "one replica is in touch, so losing either server would stop writes", fix, "redis-down")
    return ok(name, f"{good} replicas are in touch, and the primary takes no writes without them")


def _managed_persistence(name: str, info: dict[str, Any]) -> Finding:
    if info["aof_enabled"]:
        return _persistence(name, info)
    if info.get("connected_slaves"):
        return ok(name, "it is a managed server with no AOF, and a replica has its data")
    detail = "it is a managed server with no AOF and no replica in sight, so a restart may forget the queue"
    return warning(name, detail, "have its provider keep a replica; after a loss, run `fleet recover`", "redis-down")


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


def consistency(redis: Any, store: Storage) -> Iterator[Finding]:
    """Check that Redis and storage know the same jobs. Either can lose all of its data and still answer."""
    try:
        ownership.require_no_other_owner(store, redis, home="")
    except ownership.OwnedError as error:
        fix = "if it is this fleet, whose Redis has lost its data, run `fleet recover`"
        yield failed("jobs", str(error), fix, "redis-down")
        return
    newest = [job_id.decode() for job_id in redis.zrevrange(keys.ARCHIVED, 0, 2)]
    if lost := recovery.unrecovered(redis, store):
        fix = "run `fleet recover`; it needs --take-over if the fleet that had them is gone, and was another"
        yield failed("jobs", f"storage has unfinished jobs that Redis has not: {abbreviate(lost)}", fix, "redis-down")
    elif gone := [job_id for job_id in newest if not store.exists(layout.job(job_id, FINAL_RECORD))]:
        yield failed("jobs", f"storage has lost jobs that it had: {abbreviate(gone)}", "restore it", "backup-restore")
    else:
        yield ok("jobs", "storage has none that Redis has lost, and has the latest that ended")


def job_storage(redis: Any) -> Iterator[Finding]:
    """A job can have storage of its own, which the check of the fleet's says nothing about."""
    stuck = {}
    for data in redis_records(redis, sorted({*redis.smembers(keys.LIVE), *redis.zrange(keys.JOBS, 0, -1)})):
        if _HAS_STORAGE_TROUBLE.search(data) and (record := json.loads(data)).get("storage_trouble"):
            stuck[record["id"]] = record["storage_trouble"]
    name, fix = "job storage", "bring that storage back, or let the coordinator write there; it keeps trying"
    for job_id in list(stuck)[:_JOBS_SHOWN]:
        yield failed(name, f"commits or deletions of job {job_id} are stuck: {stuck[job_id]}", fix, "storage-down")
    if others := list(stuck)[_JOBS_SHOWN:]:
        yield failed(name, f"so are those of {abbreviate(others)}", fix, "storage-down")
    if not stuck:
        yield ok(name, "no job's commits or deletions are stuck")


def coordinator_problems(redis: Any) -> Iterator[Finding]:
    """What each coordinator, leading or not, says is wrong with itself."""
    for entry in presence.coordinators(redis):
        if problem := entry.get("problem"):
            fix = "see its log, and restart it; if it cannot read some events, upgrade it first"
            yield failed(
                "coordinators", f"{entry['host']} (pid {entry['pid']}): {problem}", fix, "coordinator-failover"
            )


def leader(redis: Any, timeout_s: float, *, read_only: bool, local: bool) -> Iterator[Finding]:
    if not wait_until(lambda: redis.exists(keys.LEADER), min(timeout_s, LEASE_S)):
        fix = "start `fleet coordinator`; if one is running, its log says why it does not lead"
        yield failed("leader", "no coordinator leads", fix, "coordinator-failover")
        return
    tick = {"e": codec.encode_event(Tick(drained=False))}  # This event changes nothing.
    if not (read_only or presence.has_processed(redis, redis.xadd(keys.EVENTS, tick), timeout_s)):
        fix = "restart the coordinator that leads, so that a standby or its successor takes over"
        yield failed("leader", f"it has not acted on an event in {timeout_s:g} s", fix, "coordinator-failover")
        return
    found = presence.coordinators(redis)
    leading = [f"{each['host']} (pid {each['pid']})" for each in found if each["leading"]]
    standbys = [f"{each['host']} (pid {each['pid']})" for each in found if not each["leading"]]
    yield ok("leader", f"{''.join(leading) or 'a coordinator'} {'holds the lease' if read_only else 'answers'}")
    if standbys:
        yield ok("standbys", ", ".join(standbys))
    elif not local:
        fix = "start a second `fleet coordinator` on another host"
        yield warning(
            "standbys", "none, so no job starts or ends while the leader is away", fix, "coordinator-failover"
        )
