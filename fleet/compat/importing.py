"""Makes `import NAME` give one of Fleet's packages, which is called NAME's face.

A face is imported when NAME first is. Its `__init__` may define:

- `__version__`, which `importlib.metadata.version(NAME)` then gives too.
- `_ABSENT`, which maps dotted names such as "ray.remote" to a sentence that says what to use instead. The longest
  name that matches is used, so NAME itself gives the default.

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
    from collections.abc import Iterator, Sequence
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


class _Finder:
    def __init__(self, name: str, face: str) -> None:
        self.serves = name, face
        self._name, self._face = name, face

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if _is_within(name, self._name):
            public, own = name, self._face + name[len(self._name) :]
        elif name.startswith(self._face + "."):  # `from NAME import x` looks for a missing x under the face's name.
            public, own = self._name + name[len(self._face) :], name
        else:
            return None
        if public == self._name or own in sys.modules or PathFinder.find_spec(own, path):
            return ModuleSpec(name, self, origin=own, is_package=True) if name == public else None  # type: ignore[arg-type]
        # A probe with importlib.util.find_spec expects None. The other finders then search only the face's folder.
        if sys._getframe(2).f_code.co_name == "_find_and_load_unlocked":
            raise ModuleNotFoundError(self._explain(public), name=public)
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        public = placeholder.__name__
        module = sys.modules[public] = import_module(self._face + public[len(self._name) :])
        self._explain_missing_names(module, public)

    def _explain_missing_names(self, module: ModuleType, public: str) -> None:
        namespace = vars(module)
        own_getattr = namespace.get("__getattr__")

        def __getattr__(attribute: str) -> Any:
            wanted = f"{public}.{attribute}"
            if own_getattr:
                try:
                    return own_getattr(attribute)
                except AttributeError:
                    pass
            if not attribute.startswith("__"):
                try:
                    return import_module(wanted)
                except ModuleNotFoundError as error:
                    if error.name != wanted:
                        raise
            raise AttributeError(self._explain(wanted))

        namespace["__getattr__"] = __getattr__
        # `from module import x` drops an AttributeError's text. For a package, it asks this finder for x first.
        namespace.setdefault("__path__", [])
        for attribute, value in list(namespace.items()):  # Submodules that the face has imported under its own name.
            if getattr(value, "__class__", None) is type(sys) and value.__name__ == f"{module.__name__}.{attribute}":
                import_module(f"{public}.{attribute}")

    def _explain(self, missing: str) -> str:
        absent: dict[str, str] = vars(import_module(self._face)).get("_ABSENT", {})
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
