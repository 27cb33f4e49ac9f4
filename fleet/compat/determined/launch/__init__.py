"""Determined's launch layers, for a script that starts one itself. An entrypoint's become Fleet's at submission."""

import sys
from importlib.machinery import ModuleSpec, PathFinder


class _Programs:
    """`python -m` needs a module's code, which an alias of it does not have."""

    @staticmethod
    def find_spec(name: str, *_: object) -> ModuleSpec | None:
        return PathFinder.find_spec(name, __path__) if name.startswith("determined.launch.") else None


sys.meta_path.insert(0, _Programs)
