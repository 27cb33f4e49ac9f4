"""Python imports this as it starts, since the worker puts this folder on a job's PYTHONPATH."""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

_PACKAGE = "_fleet_startup"


def _load(name: str, file: str) -> ModuleType:
    """Load a file of Fleet's under a name of its own, since this interpreter may lack Fleet, or have a `workers`."""
    loader = SourceFileLoader(name, file)
    module = sys.modules[name] = ModuleType(name)
    module.__spec__ = ModuleSpec(name, loader, is_package=True)
    module.__file__, module.__path__, module.__package__ = file, [os.path.dirname(file)], name
    loader.exec_module(module)
    return module


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != here]
    _load("_fleet_sigterms", os.path.normpath(f"{here}/../../../../fleet/system/sigterms.py")).install()
    hooks = _load(_PACKAGE, os.path.normpath(f"{here}/../__init__.py"))
    hooks.install()
    hooks.submitted_source.restart_if_script_changed(__file__)
    if PathFinder.find_spec("sitecustomize"):  # The interpreter's or the job's own, which this one has hidden.
        del sys.modules["sitecustomize"]
        import_module("sitecustomize")


if __name__ == "__main__":
    sys.modules[_PACKAGE].submitted_source.run_script()
else:
    _start()
