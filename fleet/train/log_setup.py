"""Carrying a script's logging configuration to the ranks of its training function.

Under torchrun every rank runs the script's top level, and so its `logging.basicConfig`. A function's ranks do not, and
would drop each message below a warning.
"""

import contextlib
import logging
import os
import pickle
import sys
from typing import IO, Any

from fleet.system import pickles

_Settings = dict[str, Any]


def dumps() -> bytes:
    """The logging configuration, to append to the function's pickle. An older worker never reads that far."""
    loggers = {"": logging.root, **logging.root.manager.loggerDict}
    described = {name: _describe(each) for name, each in loggers.items() if isinstance(each, logging.Logger)}
    changed = {name: settings for name, settings in described.items() if settings}
    return pickle.dumps({"disable": logging.root.manager.disable, "loggers": changed})


def apply(file: IO[bytes]) -> None:
    """Call after the function's imports have run, since those may configure loggers themselves."""
    if not (data := file.read()):
        return
    configuration = pickles.loads(data)
    if configuration["disable"]:
        logging.disable(configuration["disable"])
    for name, settings in configuration["loggers"].items():
        if name.partition(".")[0] == "torch" and "TORCH_LOGS" in os.environ:
            continue  # The job's own variable has set these.
        logger = logging.getLogger(name)
        if "level" in settings:
            logger.setLevel(settings["level"])
        logger.disabled = settings.get("disabled", logger.disabled)
        logger.propagate = settings.get("propagate", logger.propagate)
        logger.filters = logger.filters or _unpack(settings.get("filters")) or []
        if not logger.handlers:
            for handler in settings.get("handlers", ()):
                logger.addHandler(_build(handler))


def _describe(logger: logging.Logger) -> _Settings:
    """What differs from a new logger. A library sets up its own handlers when a rank imports it."""
    settings: _Settings = {}
    if logger.level != (logging.WARNING if logger is logging.root else logging.NOTSET):
        settings["level"] = logger.level
    if logger.disabled:
        settings["disabled"] = True
    if not _belongs_to_library(logger.name):
        if not logger.propagate:
            settings["propagate"] = False
        if logger.filters:
            settings["filters"] = _pack(logger.filters)
        if handlers := [found for handler in logger.handlers if (found := _describe_handler(handler))]:
            settings["handlers"] = handlers
    return settings


def _belongs_to_library(name: str) -> bool:
    package = name.partition(".")[0]
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return package != "__main__" and (package == "fleet" or "site-packages" in path or "dist-packages" in path)


def _describe_handler(handler: logging.Handler) -> _Settings | None:
    """Returns None for a handler whose output stays in this process, such as a test runner's."""
    target: _Settings = {}
    if isinstance(handler, logging.FileHandler):
        if handler.baseFilename == os.devnull:
            return None
        target = {"file": handler.baseFilename, "encoding": handler.encoding}
    elif isinstance(handler, logging.StreamHandler):
        if handler.stream in (sys.stdout, sys.__stdout__):
            target = {"stdout": True}
        elif handler.stream not in (sys.stderr, sys.__stderr__):
            return None
    elif isinstance(handler, logging.NullHandler):
        return None
    return {**target, "level": handler.level, "formatter": _pack(handler.formatter), "filters": _pack(handler.filters)}


def _build(settings: _Settings) -> logging.Handler:
    """A handler that cannot be created on this node writes to the job's log instead."""
    handler: logging.Handler = logging.StreamHandler(sys.stdout if settings.get("stdout") else sys.stderr)
    if "file" in settings:
        with contextlib.suppress(OSError):
            # Always appending, and never rotating, since other processes write to it too.
            handler = logging.FileHandler(settings["file"], encoding=settings["encoding"])
    handler.setLevel(settings["level"])
    handler.setFormatter(_unpack(settings["formatter"]))
    handler.filters = _unpack(settings["filters"]) or []
    return handler


def _pack(value: object) -> bytes | None:
    """A formatter or filter that cannot travel is left behind, since it is no reason to fail a job."""
    import cloudpickle

    with contextlib.suppress(Exception):
        return bytes(cloudpickle.dumps(value))
    return None


def _unpack(data: bytes | None) -> Any:
    with contextlib.suppress(Exception):
        return data and pickles.loads(data)
    return None
