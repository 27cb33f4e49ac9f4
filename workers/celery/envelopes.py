"""Drops malformed messages from the node's queue. Celery rejects a bad task, but a bad envelope ends its consumer."""

import functools
from typing import Any

import structlog
from kombu.transport.redis import Transport

log = structlog.get_logger()


@functools.cache
def drop_unreadable() -> None:
    """Patch kombu to skip such a message. It has already left Redis, so reading can continue with the next."""
    read: Any = Transport.on_readable

    def on_readable(transport: Any, descriptor: int) -> None:
        try:
            read(transport, descriptor)
        except transport.connection_errors:
            raise
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            log.error("dropped a message that is not one of Celery's", error=f"{type(error).__name__}: {error}"[:200])

    Transport.on_readable = on_readable  # type: ignore[method-assign]
