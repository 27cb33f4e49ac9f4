"""Python imports this as it starts, since the worker puts this folder on a job's PYTHONPATH."""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_PACKAGE = "_fleet_startup"


def _load_hooks(folder: str) -> ModuleType:
    """Under a name of their own, since the job's interpreter may lack `workers`, or the job may have its own."""
    loader = SourceFileLoader(_PACKAGE, os.path.join(folder, "__init__.py"))
    package = sys.modules[_PACKAGE] = ModuleType(_PACKAGE)
    package.__spec__ = ModuleSpec(_PACKAGE, loader, is_package=True)
    package.__file__, package.__path__, package.__package__ = loader.path, [folder], _PACKAGE
    loader.exec_module(package)
    return package


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    hooks = _load_hooks(os.path.dirname(here))
    hooks.install()
    hooks.submitted_source.restart_if_script_changed(__file__)
    if PathFinder.find_spec("sitecustomize"):  # The interpreter's or the job's own, which this one has hidden.
        del sys.modules["sitecustomize"]
        import_module("sitecustomize")


if __name__ == "__main__":
    sys.modules[_PACKAGE].submitted_source.run_script()
else:
    _start()
