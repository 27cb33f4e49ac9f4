"""Python imports this as it starts, in the child processes of a program that `python -m fleet.compat` runs."""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder, SourceFileLoader
from types import ModuleType


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    importing = ModuleType("_fleet_importing")  # It is loaded from its file, since this interpreter may lack Fleet.
    SourceFileLoader(importing.__name__, os.path.normpath(f"{here}/../importing.py")).exec_module(importing)
    importing.install_from_environment()
    if PathFinder.find_spec("sitecustomize"):  # The one that this has hidden.
        del sys.modules["sitecustomize"]
        import_module("sitecustomize")


_start()
