"""Running a list of Redis commands atomically, and only if a check in Lua passes."""

from collections.abc import Iterable

Operation = tuple[str | bytes | int | float, ...]


def guarded(guard: str, arguments: int) -> str:
    """A script that runs `guard` on the first `arguments` of ARGV and then, unless that returns, the operations."""
    # The first line makes Redis refuse the whole script when it is full or read-only, rather than half of it.
    return f"""#!lua
{guard}
local at = {arguments + 1}
while at <= #ARGV do
    local count = tonumber(ARGV[at])
    redis.call(unpack(ARGV, at + 1, at + count))
    at = at + count + 1
end
return 1
"""


def packed(operations: Iterable[Operation]) -> list[str | bytes | int | float]:
    """Flatten the operations into the script's arguments, to follow those of the guard."""
    return [item for operation in operations for item in (len(operation), *operation)]
