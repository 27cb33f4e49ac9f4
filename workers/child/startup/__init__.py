"""Hooks that run first in each of a job's Python processes, when the job's variables ask for them.

A forked rank calls `install`. Every other process, in any interpreter, gets there through `site/sitecustomize.py`. So
this package uses only the standard library of Python 3.8, and imports as little of that as it can.
"""

import os

from . import private_store, submitted_source

SNAPSHOT_VARIABLE = "FLEET_SOURCE_SNAPSHOT"
PRIVATE_STORE_VARIABLE = "FLEET_PRIVATE_STORE"
RESUME_PROBE_VARIABLE = "FLEET_RESUME_PROBE"
PROJECT_VARIABLE = "FLEET_PROJECT_PACKAGES"
"""The folder of the project's own packages. A .pth file in a locked environment adds it as Python starts."""
COMPAT_VARIABLE = "FLEET_COMPAT"
SITE_FOLDER = os.path.join(os.path.dirname(__file__), "site")


def install() -> None:
    if PRIVATE_STORE_VARIABLE in os.environ:
        private_store.install()
    if SNAPSHOT_VARIABLE in os.environ:
        submitted_source.install(os.environ[SNAPSHOT_VARIABLE])
    if RESUME_PROBE_VARIABLE in os.environ:
        from . import resume_probe

        resume_probe.install()
    if COMPAT_VARIABLE in os.environ:
        _install_faces()


def follow_job() -> None:
    """The process has gone on to another trial, whose variables it now has."""
    submitted_source.follow_job()


def _install_faces() -> None:
    """The file is loaded by its path, since this interpreter may lack Fleet and have the real Ray."""
    from importlib.machinery import SourceFileLoader
    from types import ModuleType

    importing = ModuleType("_fleet_importing")
    file = os.path.normpath(f"{os.path.dirname(__file__)}/../../../fleet/compat/importing.py")
    SourceFileLoader(importing.__name__, file).exec_module(importing)
    importing.install_from_environment()
