"""Makes `import NAME` give one of Fleet's packages, which is called NAME's face.

A face is imported when NAME first is. Its `__init__` may define:

- `__version__`, which `importlib.metadata.version(NAME)` then gives too.
- `_ABSENT`, which maps dotted names such as "ray.remote" to a sentence that says what to use instead. The longest
  name that matches is used, so NAME itself gives the default.
- `_MODULES`, which maps the dotted names of modules that have no file to the sources of their names. A source is
  `MODULE` for its `__all__`, or `MODULE:NAME SHOWN=NAME …` for some names. An earlier source wins over a later one.

Every Python process of a job loads this file as it starts, even in an interpreter that lacks Fleet. So it uses only the
standard library of Python 3.8, and imports as little of that as it can.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator, Sequence
    from importlib.metadata import Distribution, DistributionFinder
    from types import ModuleType
    from typing import Any

FACES = {"determined": "fleet.compat.determined", "ray": "fleet.compat.ray"}
VARIABLE = "FLEET_COMPAT"
"""Names the faces that a process installs as it starts, separated by commas."""


def install(name: str, face: str) -> None:
    """From now on, `name` and its submodules are `face` and its submodules, whatever else is installed."""
    if any(getattr(finder, "serves", None) == (name, face) for finder in sys.meta_path):
        return
    for loaded in [each for each in sys.modules if _is_within(each, name)]:
        del sys.modules[loaded]
    sys.meta_path.insert(0, _Finder(name, face))


def install_from_environment() -> None:
    for name in os.environ.get(VARIABLE, "").split(","):
        if name in FACES:
            install(name, FACES[name])


def _is_within(module: str, package: str) -> bool:
    return module == package or module.startswith(package + ".")


class _Loader:
    def __init__(self, execute: Callable[[ModuleType], None]) -> None:
        self.exec_module = execute

    def create_module(self, spec: ModuleSpec) -> None:
        return None


class _Finder:
    def __init__(self, name: str, face: str) -> None:
        self.serves = name, face
        self._name, self._face = name, face

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if _is_within(name, self._name):
            public, own = name, self._face + name[len(self._name) :]
        elif _is_within(name, self._face):  # Pickles use these names, and so does `from NAME import x`.
            public, own = self._name + name[len(self._face) :], name
        else:
            return None
        gathered = public != self._name and public in self._setting("_MODULES")
        spec = None if gathered or name == self._name else PathFinder.find_spec(own, path)
        if name == public and (name == self._name or gathered or spec or own in sys.modules):
            return ModuleSpec(name, _Loader(self._alias), origin=own, is_package=True)  # type: ignore[arg-type]
        if gathered:
            return ModuleSpec(name, _Loader(self._gather), is_package=True)  # type: ignore[arg-type]
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_explain(module: ModuleType) -> None:
                execute(module)
                self._explain_missing_names(module)

            spec.loader.exec_module = execute_and_explain  # type: ignore[method-assign]
        # A probe with importlib.util.find_spec expects None. The other finders then search only the face's folder.
        elif not spec and own != self._face and sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            raise ModuleNotFoundError(self._explain(public), name=public)
        return spec

    def _setting(self, name: str) -> dict[str, Any]:
        setting: dict[str, Any] = vars(sys.modules.get(self._face) or import_module(self._face)).get(name, {})
        return setting

    def _public_name(self, module: ModuleType) -> str:
        return self._name + module.__name__[len(self._face) :]

    def _alias(self, placeholder: ModuleType) -> None:
        module = import_module(self._face + placeholder.__name__[len(self._name) :])
        sys.modules[placeholder.__name__] = module
        self._explain_missing_names(module)  # It may have been imported before this finder was installed.

    def _gather(self, module: ModuleType) -> None:
        lazy: dict[str, ModuleType] = {}  # The names that their modules import on first use.
        for source in reversed(self._setting("_MODULES")[self._public_name(module)]):
            path, _, listed = source.partition(":")
            found = import_module(path)
            for entry in listed.split() or vars(found)["__all__"]:
                shown, _, original = entry.partition("=")
                if not (listed or shown in vars(found)):
                    lazy[shown] = found
                elif not isinstance(value := getattr(found, original or shown), type(sys)) or listed:
                    setattr(module, shown, value)
        if lazy:

            def __getattr__(name: str) -> Any:
                if name not in lazy:
                    raise AttributeError(name)
                return getattr(lazy[name], name)

            vars(module)["__getattr__"] = __getattr__
        self._explain_missing_names(module)

    def _explain_missing_names(self, module: ModuleType) -> None:
        namespace, public = vars(module), self._public_name(module)
        own_getattr = namespace.get("__getattr__")
        if hasattr(own_getattr, "explains") or not _is_within(module.__name__, self._face):
            return

        def __getattr__(attribute: str) -> Any:
            wanted = f"{public}.{attribute}"
            if own_getattr:
                try:
                    return own_getattr(attribute)
                except AttributeError:
                    pass
            if not attribute.startswith("__"):
                try:
                    return import_module(f"{module.__name__}.{attribute}")
                except ModuleNotFoundError as error:
                    if error.name != wanted:
                        raise
            raise AttributeError(self._explain(wanted))

        vars(__getattr__)["explains"] = True
        namespace["__getattr__"] = __getattr__
        # `from module import x` drops an AttributeError's text. For a package, it asks this finder for x first.
        namespace.setdefault("__path__", [])

    def _explain(self, missing: str) -> str:
        absent = self._setting("_ABSENT")
        closest = max((name for name in absent if _is_within(missing, name)), key=len, default=None)
        advice = absent[closest] if closest else "See docs/migrating.md for what to use instead."
        return f"Fleet stands in for {self._name} here, and has no {missing}. {advice}"

    def find_distributions(self, context: DistributionFinder.Context | None = None) -> Iterator[Distribution]:
        """Answers only a question about this name, so that a list of what is installed stays true."""
        if context is None or (context.name or "").lower() != self._name:
            return
        from importlib.metadata import Distribution

        face = import_module(self._face)
        metadata = f"Metadata-Version: 2.1\nName: {self._name}\nVersion: {vars(face).get('__version__', '0')}\n"

        class Face(Distribution):
            def read_text(self, filename: str) -> str | None:
                return metadata if filename == "METADATA" else None

            def locate_file(self, path: Any) -> Any:
                from pathlib import Path

                return Path(face.__path__[0]).parent / path

        yield Face()
