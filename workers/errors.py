"""Exceptions that say whether the job or the node is the reason that an attempt cannot continue, and their text."""


class SetupError(Exception):
    """The job lacks something that it needs. With `local`, only this node lacks it, and another node may have it."""

    def __init__(self, message: str, *, local: bool = False) -> None:
        super().__init__(message)
        self.local = local


class NodeError(Exception):
    """The node has a problem, perhaps a temporary one, that is not the job's fault."""


def printable(text: str) -> str:
    """Escape lone surrogates, which a file's name can hold and an event cannot carry."""
    return text.encode(errors="backslashreplace").decode()
