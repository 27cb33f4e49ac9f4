"""The results that Celery tasks are owed.

The commit that finishes a job adds it to the outbox. It leaves in the step that queues the tasks which follow it, so a
coordinator's crash neither loses nor repeats those. Until then, storage goes on marking the job as unfinished, and
recovery puts it back in the outbox if Redis loses it.

A message that made no job of its own, such as a cancellation or a repeated id, is owed a `Reply` instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from fleet.model import codec
from fleet.model.tasks import Task
from fleet.store.redis import keys

ARCHIVED = "archived"
"""A job's value in the outbox once the archiver has stored it, and has left the rest of its work for later."""

Sending = tuple[str, str]
"""The key of a list in Redis, and a Celery message for it."""

_HOLD = "return redis.call('HEXISTS', KEYS[1], ARGV[1]) == 1 and redis.call('HSET', KEYS[1], ARGV[1], ARGV[2]) + 1"

# Redis does not undo half a script, so every list is tried before the first write.
_SETTLE = """#!lua
local owed = redis.call('HGET', KEYS[1], ARGV[1])
if not owed then return end
for at = 3, #KEYS do redis.call('LLEN', KEYS[at]) end
for at = 3, #KEYS do redis.call('LPUSH', KEYS[at], ARGV[at]) end
if owed == ARGV[2] then redis.call('HINCRBY', KEYS[2], ARGV[1], 1) end
redis.call('HDEL', KEYS[1], ARGV[1])
"""


@dataclass(frozen=True)
class Reply:
    task_id: str
    task: Task
    kind: Literal["result", "cancelled", "unlock", "refused", "conflict"]
    """result: the result of the job that has this id, once it has ended.
    cancelled: `fleet.cancel` has been applied to the job in `text`.
    unlock: a chord's body is sent once the results in `text` are ready.
    refused: the task fails, and `text` says why.
    conflict: the same for what follows the task. Its own result is left alone, since it is another job's.
    """
    text: str = ""


def add_reply(redis: Any, reply: Reply) -> None:
    redis.hset(keys.REPLIES, reply.task.digest, codec.encode(reply))


def hold(redis: Any, job_id: str) -> bool:
    """For the archiver. If the job's result is still owed, returns True, and has the job archived again afterwards."""
    return bool(redis.eval(_HOLD, 1, keys.OUTBOX, job_id, ARCHIVED))


def settle(redis: Any, table: str, name: str, sendings: Sequence[Sending]) -> None:
    """Queue the messages and remove the entry, in one step, unless another coordinator has done so."""
    lists, messages = [key for key, _ in sendings], [message for _, message in sendings]
    redis.eval(_SETTLE, 2 + len(lists), table, keys.UNARCHIVED, *lists, name, ARCHIVED, *messages)
