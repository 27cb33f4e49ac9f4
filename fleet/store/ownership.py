"""Recording which fleet owns a storage, so that no job runs on two fleets.

A fleet is identified by the id in its Redis. Each owner writes its own record, `owners/GENERATION.FLEET.json`, and the
highest generation is the current owner. Not every S3 server has conditional writes, so a claimant first writes a bid
and then lists the other bids. If two fleets claim at once, at least one sees the other and backs off.

A copy of a Redis has the fleet's id too, so the record also names the Redis process. A coordinator that cannot tell a
copy from a restart writes a query, `owners/NAME.query`, which any coordinator of the recorded process answers by
deleting it.
"""

import json
import os
import random
import re
import socket
import time
from dataclasses import dataclass, field
from typing import Any

from fleet.model import layout
from fleet.model.errors import StorageError, UnavailableError
from fleet.store import documents
from fleet.store.documents import Document
from fleet.store.objects.storage import Storage
from fleet.store.redis import keys
from fleet.system import network

_RECORD = re.compile(r"(\d{6})\.([^.]+)\.json")
_BID = re.compile(r"(\d{6})\.([^.]+)\.\w+\.bid")
_QUERY = ".query"
_RENEW_S = 60.0
_GONE_S = 3 * _RENEW_S
_BID_LIFETIME_S = 120.0
"""A bid that is this much older than ours was left by a claimant that died."""
_OPTIONAL = ("server", "network", "home", "storage")
_TRIES = 6
_JOBS_SAMPLED = 32


class OwnedError(UnavailableError):
    """Another fleet owns the storage."""


@dataclass(frozen=True)
class Claimant:
    """A fleet that wants to own a storage."""

    fleet: str
    redis: str
    """The address of its Redis, without the password."""
    server: str = ""
    """The `run_id` of the Redis process, and the database's number."""
    home: str = ""
    """The FLEET_HOME of a local fleet."""
    established: bool = False
    """Whether a coordinator has used this Redis with this storage, perhaps in a release that recorded no owner."""
    earlier: tuple[str, ...] = ()
    """The fleet ids that this process saw at the same address before Redis lost its data."""
    earlier_servers: frozenset[str] = frozenset()
    """Every `server` that this process has seen at the address, through restarts and failovers."""
    host: str = field(default_factory=socket.gethostname)
    network: str = field(default_factory=network.namespace_id)
    """Two claimants with the same `network` and the same address have reached the same Redis."""


def fleet_id(redis: Any) -> str:
    """The fleet's id, which lasts as long as its Redis keeps its data. It is created if this Redis has none."""
    _, stored = redis.pipeline().setnx(keys.IDENTITY, os.urandom(8).hex()).get(keys.IDENTITY).execute()
    return str(stored.decode())


def claimant(redis: Any, address: str, storage: Storage) -> Claimant:
    fleet = (redis.get(keys.IDENTITY) or b"").decode() or fleet_id(redis)
    server = f"{redis.info('server')['run_id']}/{redis.connection_pool.connection_kwargs.get('db', 0)}"
    return Claimant(fleet, address, server, established=redis.hget(keys.CONFIG, "storage") == storage.url.encode())


def owner(storage: Storage) -> Document | None:
    return _owner(storage, _records(storage))


def claim(
    storage: Storage, me: Claimant, *, renew: bool = False, take_over: bool = False, unanswered: bool = False
) -> None:
    """Become the owner, or raise `OwnedError`. With `renew`, the current owner also updates its last-seen time.

    `unanswered` says that a query went unanswered. A new generation then tells the recorded Redis, if it still runs,
    that it has been replaced.
    """
    for _ in range(_TRIES):
        records = _records(storage)
        current = _owner(storage, records)
        if take_over or (_is_private(storage.url, me.home) and current is None):
            for fleet in _unrecorded(storage, me, records):
                _write(storage, 0, Claimant(fleet, "", host=""))
        same_fleet = current and current["fleet"] == me.fleet and not _is_copy(storage, me, current, records)
        if same_fleet and not ((take_over or unanswered) and may_be_copy(me, current)):
            if renew:
                _write(storage, records[-1][0], me, current)
            return
        if not (take_over or same_fleet):
            _require_vacant(storage, me, current, records)
        generation = records[-1][0] + 1 if records else 1
        if _win_bid(storage, generation, me):
            return
        time.sleep(random.uniform(0.05, 0.5))
    raise StorageError(f"another fleet is claiming {storage.url} at this moment; try again", transient=True)


def require(storage: Storage, me: Claimant) -> None:
    """Raise `OwnedError` unless `me` may take up every unfinished job in this storage. Nothing is written."""
    records = _records(storage)
    current = _owner(storage, records)
    if current is None or current["fleet"] != me.fleet or _is_copy(storage, me, current, records):
        _require_vacant(storage, me, current, records)
    if not _is_private(storage.url, me.home):
        _require_no_unrecorded(storage, me, records)


def require_no_other_owner(storage: Storage, redis: Any | None, home: str) -> None:
    """Raise `OwnedError` if the recorded owner is another fleet. A stopped local fleet has only its `home`."""
    if _is_private(storage.url, home) or (current := owner(storage)) is None:
        return
    if not (redis.get(keys.IDENTITY) == current["fleet"].encode() if redis else current["home"] == home):
        raise owned_error(storage, current)


def may_be_copy(me: Claimant, current: Document | None) -> bool:
    """Whether our Redis is the owner's after a restart or a copy of it, with nothing to show which."""
    if current is None or me.earlier or me.home or current["home"]:
        return False
    same_name = (me.fleet, me.redis) == (current["fleet"], current["redis"])
    return same_name and me.server != current["server"] and me.network != current["network"]


def ask(storage: Storage, name: str) -> bool:
    """Write a query. Return whether the owner renewed its record recently enough for an answer to be likely."""
    storage.put(layout.join(layout.OWNERS, name + _QUERY), b"")
    listed = storage.describe_folder(layout.OWNERS)  # Its times are all from the storage's clock.
    renewed = max(stat.modified for file, stat in listed.items() if _RECORD.fullmatch(file))
    return max(stat.modified for stat in listed.values()) - renewed < _GONE_S


def queries(storage: Storage) -> list[str]:
    return [name.removesuffix(_QUERY) for name in storage.children(layout.OWNERS) if name.endswith(_QUERY)]


def delete_query(storage: Storage, name: str) -> None:
    storage.delete(layout.join(layout.OWNERS, name + _QUERY))


def owned_error(storage: Storage, current: Document) -> OwnedError:
    kind = f"the local fleet of {current['home']}" if current["home"] else "another fleet"
    where = f"host {current['host']}, Redis {current['redis']}, last seen {_format_time(current['seen_at'])}"
    return _owned_error(storage, f"{kind} ({where})")


def _records(storage: Storage) -> list[tuple[int, str]]:
    """(generation, fleet) pairs, with the owner last. Generation 0 marks fleets that an operator has declared gone."""
    found = filter(None, map(_RECORD.fullmatch, storage.children(layout.OWNERS)))
    return sorted((int(match[1]), match[2]) for match in found)


def _owner(storage: Storage, records: list[tuple[int, str]]) -> Document | None:
    if not records or records[-1][0] == 0:
        return None
    key = _key(*records[-1])
    blank = {"host": "unknown", "redis": "unknown", "seen_at": 0} | dict.fromkeys(_OPTIONAL, "")
    try:
        record = documents.parse(storage.get(key), layout.join(storage.url, key))
    except documents.DamagedError:
        record = {}  # The file's name still identifies the owner.
    return {**blank, **record, "fleet": records[-1][1]}


def _is_copy(storage: Storage, me: Claimant, current: Document, records: list[tuple[int, str]]) -> bool:
    """Whether two Redis servers have this fleet's id, as when a backup is restored beside the one that it came from.

    A restart or a failover changes the server too, but not its address. At the same address, only a process that was
    running when the other server took over can know; see `may_be_copy` for the rest.
    """
    if me.home or current["home"] or me.server == current["server"]:
        return False
    if me.redis == current["redis"]:
        if not me.earlier or current["server"] in me.earlier_servers:
            return False
    elif not me.earlier and abs(time.time() - current["seen_at"]) < _GONE_S:
        return True
    before = _owner(storage, records[:-1])  # The other server may have been given the storage.
    return before is not None and before["fleet"] == me.fleet and before["server"] in {me.server, *me.earlier_servers}


def _require_vacant(storage: Storage, me: Claimant, current: Document | None, records: list[tuple[int, str]]) -> None:
    if current:
        if not _has_replaced(storage, me, current):
            raise owned_error(storage, current)
    elif not (me.established or me.earlier or _is_private(storage.url, me.home)):
        _require_no_unrecorded(storage, me, records)


def _has_replaced(storage: Storage, me: Claimant, current: Document) -> bool:
    """Whether the owner is known to be gone, because our Redis is where its Redis was.

    An address alone does not show that: `redis://redis:6379` is a different server in each cluster.
    """
    if current["fleet"] == me.fleet:
        return False  # Our Redis is a copy of the owner's.
    if current["fleet"] in me.earlier or (me.server and me.server == current["server"]):
        return True
    if me.home:
        copied = _is_private(storage.url, me.home) and _is_private(current["storage"], current["home"])
        return copied or (me.host, me.home) == (current["host"], current["home"])
    return not current["home"] and (me.host, me.redis) == (current["host"], current["redis"])


def _is_private(url: str, home: str) -> bool:
    """Whether `url` is a local fleet's default storage, which is copied or moved along with its FLEET_HOME."""
    return bool(home) and url == os.path.join(home, "storage")


def _unrecorded(storage: Storage, me: Claimant, records: list[tuple[int, str]]) -> list[str]:
    """Fleets that have unfinished jobs here but no owner's record, because their release wrote none."""
    return sorted(set(storage.children(layout.UNFINISHED)) - {me.fleet, *me.earlier, *(fleet for _, fleet in records)})


def _require_no_unrecorded(storage: Storage, me: Claimant, records: list[tuple[int, str]]) -> None:
    for fleet in _unrecorded(storage, me, records):
        from fleet.store.jobs.history import FINISHED, stored_record

        for name in storage.keys_after(layout.unfinished(fleet), "", _JOBS_SAMPLED):
            record = stored_record(storage, name)
            if record and record["state"] not in FINISHED:
                written = max((stat.modified for stat in storage.describe_folder(f"jobs/{name}").values()), default=0)
                clue = f"its job {record['id']} is unfinished, and was last seen {_format_time(written)}"
                raise _owned_error(storage, f"the fleet {fleet}, which has not recorded its host or its Redis ({clue})")


def _win_bid(storage: Storage, generation: int, me: Claimant) -> bool:
    bid = f"{generation:06d}.{me.fleet}.{os.urandom(4).hex()}.bid"
    storage.put(layout.join(layout.OWNERS, bid), b"")
    try:
        listed = storage.describe_folder(layout.OWNERS)
        now = listed[bid].modified if bid in listed else 0.0
        for name, stat in listed.items():
            match = _RECORD.fullmatch(name) or (_BID.fullmatch(name) if now - stat.modified < _BID_LIFETIME_S else None)
            if match and int(match[1]) >= generation and match[2] != me.fleet:
                return False
        _write(storage, generation, me)
        return True
    finally:
        storage.delete(layout.join(layout.OWNERS, bid))


def _write(storage: Storage, generation: int, me: Claimant, current: Document | None = None) -> None:
    # A local fleet's coordinator does not know its FLEET_HOME, so it keeps the one that its supervisor recorded.
    home = me.home or (current["home"] if current and current["redis"] == me.redis else "")
    record = {
        "version": 1,
        "host": me.host,
        "redis": me.redis,
        "server": me.server,
        "network": me.network,
        "home": home,
        "storage": storage.url,
    }
    if current and record.items() <= current.items() and abs(time.time() - current["seen_at"]) < _RENEW_S:
        return
    storage.put(_key(generation, me.fleet), json.dumps({**record, "seen_at": time.time()}).encode())


def _key(generation: int, fleet: str) -> str:
    return layout.join(layout.OWNERS, f"{generation:06d}.{fleet}.json")


def _owned_error(storage: Storage, who: str) -> OwnedError:
    return OwnedError(
        f"{storage.url} belongs to {who}. To use that fleet, set FLEET_REDIS_URL to its Redis; for a second fleet, set "
        "another FLEET_STORAGE. If it is gone for good, `fleet recover --take-over` gives its storage and its jobs to "
        "this one"
    )


def _format_time(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(when)) if when else "at an unknown time"
