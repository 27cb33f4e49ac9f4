"""Changes a module once the program has imported it, without importing it sooner."""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence


def after_import(wanted: str, change: Callable[[ModuleType], None]) -> None:
    if wanted in sys.modules:
        change(sys.modules[wanted])
        return

    class Loader(SourceFileLoader):
        def exec_module(self, module: ModuleType) -> None:
            super().exec_module(module)
            change(module)

    class Finder:
        def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
            spec = PathFinder.find_spec(name, path) if name == wanted else None
            if spec and isinstance(spec.loader, SourceFileLoader):
                spec.loader = Loader(name, spec.loader.path)
            return spec

    sys.meta_path.insert(0, Finder())
