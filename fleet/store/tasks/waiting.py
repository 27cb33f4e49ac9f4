"""Reading the messages that no coordinator has turned into jobs yet, without taking them."""

import json
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from fleet.model import layout
from fleet.store.documents import Document
from fleet.store.redis import keys

if TYPE_CHECKING:  # It imports pydantic and kombu, which are needed only if a message is found.
    from fleet.store.tasks.messages import Message

UNTAKEN = "its message waits for a coordinator"
CANCELLED = "cancelled before a coordinator took its message"
_PAGE = 256
LISTS = (*keys.SUBMIT_LISTS, keys.INTAKE, keys.DEFERRED)
"""In the order in which a message moves through them, so that one which moves during a search is still found."""

# Returns whether more may follow, the hash of the page's first message, and the messages that hold one of the texts.
_SEARCH = """#!lua flags=no-writes
local page = redis.call('LRANGE', KEYS[1], ARGV[1], ARGV[1] + ARGV[2] - 1)
local reply = {#page == tonumber(ARGV[2]) and 1 or 0, page[1] and redis.sha1hex(page[1]) or ''}
for _, message in ipairs(page) do
    if ARGV[3] ~= '' and redis.sha1hex(message) == ARGV[3] then
        reply[1] = 0
        break
    end
    for at = 4, #ARGV do
        if string.find(message, ARGV[at], 1, true) then
            reply[#reply + 1] = message
            break
        end
    end
end
return reply
"""


def search(redis: Any, key: str, texts: list[str], until: bytes = b"") -> tuple[list[bytes], bytes]:
    """The messages in one list that hold any of the texts, newest first.

    Also returns a mark. Give it as `until` to the next search, to look only at messages that have come since.
    """
    found, marks, more = list[bytes](), list[bytes](), True
    while more:  # New messages push the others back, so one may be seen twice, and none is missed.
        more, mark, *matches = redis.eval(_SEARCH, 1, key, len(marks) * _PAGE, _PAGE, until, *texts)
        found += matches
        marks.append(mark)
    return found, marks[0]


def record(redis: Any, storage_url: str, job_id: str) -> Document | None:
    """The record that a waiting message's job will have, as far as it is known."""
    if not job_id.isprintable():
        return None
    texts = [json.dumps(job_id), json.dumps(job_id, ensure_ascii=False)]
    found = (_record(redis, storage_url, each) for each in _submissions(redis, texts) if each.id == job_id)
    return next(found, None)


def records(redis: Any, storage_url: str) -> list[Document]:
    """The same for every waiting message whose id has no job in Redis, in the order in which they will be taken."""
    by_id = {each.id: each for each in reversed(list(_submissions(redis, [""])))}
    return [
        _record(redis, storage_url, each) for each in reversed(by_id.values()) if not redis.exists(keys.record(each.id))
    ]


def reason(message: "Message") -> str:
    """What a waiting message's status says."""
    return UNTAKEN if message.spec else f"{UNTAKEN}, which will reject it: {message.refusal}"


def _submissions(redis: Any, texts: list[str]) -> Iterator["Message"]:
    for key in LISTS:
        for raw in reversed(search(redis, key, texts)[0]):
            from fleet.store.tasks import messages

            if (message := messages.read(raw)) and message.makes_job:
                yield message


def _record(redis: Any, storage_url: str, message: "Message") -> Document:
    from fleet.model import codec
    from fleet.model.jobs import Job

    root = layout.join(storage_url, layout.job(message.id))
    job = Job(message.id, message.spec, storage_url, storage_url, root, time.time())
    job.tags = message.spec.tags if message.spec else {}
    job.reason = reason(message)
    if message.spec and (revoked_at := redis.zscore(keys.REVOKED, message.id)):
        job.state = job.outcome = "cancelled"
        job.finished_at, job.reason = revoked_at, CANCELLED
    return dict(json.loads(codec.encode_record(job)))
