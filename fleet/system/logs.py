"""The services' own logs: readable on a terminal, JSON lines anywhere else."""

import contextlib
import json
import logging
import os
import sys

import structlog

from fleet.model import credentials

_MIN_REDACTED_LENGTH = 8
"""Shorter credentials are not redacted, since they would match ordinary text by chance."""


class _Logger(structlog.WriteLogger):
    """Drops a line that cannot be written, as on a full disk, so that logging never stops its caller."""

    def msg(self, message: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # A closed file raises ValueError.
            super().msg(message)

    debug = info = warning = error = exception = critical = msg


def configure(**context: str) -> None:
    """Route structlog and the libraries' standard logging to standard error, with `context` on every line."""

    def add_context(_: object, __: str, event: structlog.typing.EventDict) -> structlog.typing.EventDict:
        return {**context, **event}

    shared: list[structlog.typing.Processor] = [
        add_context,
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", utc=True),
        structlog.processors.format_exc_info,
    ]
    render = structlog.dev.ConsoleRenderer() if sys.stderr.isatty() else structlog.processors.JSONRenderer()
    hidden = {
        form: f"[{name}]"
        for value, name in sorted(credentials.values(os.environ).items(), key=lambda item: -len(item[0]))
        if len(value) >= _MIN_REDACTED_LENGTH
        for form in (json.dumps(repr(value)[1:-1])[1:-1], json.dumps(value)[1:-1], value)
    }

    def renderer(logger: object, method: str, event: structlog.typing.EventDict) -> str:
        """Libraries' messages and tracebacks can quote anything, so credentials are taken out of the whole line."""
        line = str(render(logger, method, event))
        for form, name in hidden.items():
            line = line.replace(form, name)
        return credentials.without_passwords(line)

    logger = _Logger(sys.stderr)
    structlog.configure(
        processors=[*shared, renderer],
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=lambda *_: logger,
    )
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(structlog.stdlib.ProcessorFormatter(renderer, foreign_pre_chain=shared))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(True)
