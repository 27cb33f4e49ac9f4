"""A tunnel in Redis: a hash of its state, and a stream for each direction.

An entry's id is the offset at which its bytes end. A reader's offset acknowledges what is before it, which is then
trimmed, and a writer is turned away while its stream is full. Every key has a lifetime, which each read renews.
"""

import dataclasses
import hashlib
import json
from typing import Any, Literal

from fleet.model import limits
from fleet.model.tunnels import Received, TunnelRequest
from fleet.store.redis import keys

RING = b"tunnel "
"""With a tunnel's name after it, this is put on a node's bell until the node has accepted the tunnel."""

_LONGEST_BLOCK_S = 5.0
"""Less than the timeout of Redis's sockets."""

_PRELUDE = f"""
local state, outgoing, incoming = unpack(KEYS)
local side, other = ARGV[1], ARGV[1] == 'node' and 'client' or 'node'
local now = tonumber(redis.call('TIME')[1])
local function get(field) return redis.call('HGET', state, field) end
local function keep(key) redis.call('EXPIRE', key, {2 * limits.TUNNEL_SILENT_S}) end
local function remove(why) redis.call('DEL', state, outgoing, incoming) return why end
"""
_OPEN = """
if get('request') then return end
redis.call('HSET', state, 'request', ARGV[2], 'node', ARGV[3], 'incarnation', ARGV[4], 'bell', ARGV[5])
redis.call('HSET', state, 'client heard', now, 'node heard', now)
keep(state)
"""
_ACCEPT = """
if get('incarnation') ~= ARGV[2] or get('closed by') or get('accepted') then return false end
redis.call('HSET', state, 'accepted', 1)
return get('request')
"""
_SEND = f"""
if not get('request') or get('closed by') then return 1 end
local sent, offset = tonumber(get(side .. ' sent') or 0), tonumber(ARGV[2])
if offset < sent then return 1 end
if offset > sent then return remove(1) end
if not get('accepted') or redis.call('XLEN', outgoing) >= {limits.TUNNEL_CHUNKS} then return 0 end
redis.call('XADD', outgoing, ARGV[4] .. '-0', 'data', ARGV[3])
redis.call('HSET', state, side .. ' sent', ARGV[4])
keep(outgoing)
return 1
"""
_CHECK = f"""
if not get('request') then return remove('gone') end
redis.call('HSET', state, side .. ' heard', now)
redis.call('XTRIM', incoming, 'MINID', ARGV[2] .. '-1')
keep(state) keep(outgoing) keep(incoming)
if get('closed by') then return get('closed by') == side and 'gone' end
if side == 'client' and redis.call('HGET', '{keys.MEMBERS}', get('node')) ~= get('incarnation') then
    return remove('lost')
end
if now - get(other .. ' heard') > {limits.TUNNEL_SILENT_S} then
    return remove(get('accepted') and 'silent' or 'unanswered')
end
if not get('accepted') then
    redis.call('RPUSH', get('bell'), ARGV[3])
    keep(get('bell'))
end
"""
_CLOSE = """
if get('closed by') == side then return end
if get('closed by') or not get('accepted') then return remove() end
redis.call('HSET', state, 'closed by', side)
redis.call('XADD', outgoing, (get(side .. ' sent') or '0') .. '-1', 'ended', ARGV[2])
keep(outgoing)
"""

_ENDINGS = {
    b"gone": f"it was closed, or Redis lost it, or this end was out of touch for {limits.TUNNEL_SILENT_S} s",
    b"lost": "the rank's node is gone",
    b"silent": f"its other end has been silent for {limits.TUNNEL_SILENT_S} s",
    b"unanswered": f"the rank's node did not answer within {limits.TUNNEL_SILENT_S} s; its worker's log may say why",
}


def name_of(job_id: str, tunnel: str) -> str:
    """Whoever is allowed into one job cannot name another's tunnel, and a name does not give away the client's id."""
    return hashlib.sha256(json.dumps([job_id, tunnel]).encode()).hexdigest()[:32]


class End:
    def __init__(self, redis: Any, name: str, side: Literal["client", "node"]) -> None:
        self._redis, self._name, self._side = redis, name, side
        parts = ("state", "up", "down") if side == "client" else ("state", "down", "up")
        self._keys = [keys.tunnel(name, part) for part in parts]

    def open(self, request: TunnelRequest, node: str, incarnation: str) -> None:
        """The node hears of it at the client's first `receive`."""
        self._run(_OPEN, json.dumps(dataclasses.asdict(request)), node, incarnation, keys.orders_changed(incarnation))

    def accept(self, incarnation: str) -> TunnelRequest | None:
        """Only the first call gets the request. Fields that a newer client has added are left out."""
        if (found := self._run(_ACCEPT, incarnation)) is None:
            return None
        given = json.loads(found)
        return TunnelRequest(**{field.name: given[field.name] for field in dataclasses.fields(TunnelRequest)})

    def send(self, offset: int, data: bytes) -> bool:
        """A gap means that Redis has lost writes. That ends the tunnel, as `receive` then reports."""
        return bool(self._run(_SEND, offset, data, offset + len(data)))

    def receive(self, offset: int, wait_s: float) -> Received:
        if ending := self._run(_CHECK, offset, RING + self._name.encode()):
            return Received(b"", _ENDINGS[ending])
        block_ms = int(1000 * min(wait_s, _LONGEST_BLOCK_S)) or None
        reply = self._redis.xread({self._keys[2]: f"{offset}-0"}, block=block_ms)
        entries = [fields for _, fields in reply[0][1]] if reply else []
        ended = next((each[b"ended"].decode() for each in entries if b"ended" in each), None)
        return Received(b"".join(each.get(b"data", b"") for each in entries), ended)

    def close(self, why: str) -> None:
        """The other end can still read what has been sent. The second end to close removes the keys."""
        self._run(_CLOSE, why)

    def _run(self, script: str, *arguments: object) -> Any:
        return self._redis.register_script(_PRELUDE + script)(keys=self._keys, args=[self._side, *arguments])
