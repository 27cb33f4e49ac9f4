"""The errors by which a worker's parts say whose fault it is that an attempt cannot go on."""


class SetupError(Exception):
    """The job lacks something. With `local`, it is this node that lacks it, and another node may have it."""

    def __init__(self, message: str, *, local: bool = False) -> None:
        super().__init__(message)
        self.local = local


class NodeError(Exception):
    """The node has trouble of its own, which may pass and says nothing against the job."""


def printable(text: str) -> str:
    """A file's name can hold lone surrogates, which an event cannot carry."""
    return text.encode(errors="backslashreplace").decode()
