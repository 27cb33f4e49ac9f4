"""A list of Redis commands that are carried out all or none, behind a guard."""

from collections.abc import Iterable

Operation = tuple[str | bytes | int | float, ...]


def guarded(guard: str, arguments: int) -> str:
    """A script: the Lua `guard`, which has the first `arguments` and returns to refuse, and then the operations."""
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
    """As the arguments that follow the guard's."""
    return [item for operation in operations for item in (len(operation), *operation)]
