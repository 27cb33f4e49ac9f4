"""Loads a pickle without importing or calling anything that it names. Each object becomes a record of its parts."""

import pickle
from collections.abc import Callable, Iterable
from typing import IO, Any, Self


class Inert:
    """Stands in for an instance of any class, or for the result of any function."""

    name = ""
    arguments: tuple[Any, ...]
    state: Any
    items: dict[Any, Any]

    def __new__(cls, *arguments: Any, **_: Any) -> Self:
        made = super().__new__(cls)
        made.arguments, made.state, made.items = arguments, None, {}
        return made

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.items[key] = value

    def append(self, value: Any) -> None:
        self.items[len(self.items)] = value

    def extend(self, values: Iterable[Any]) -> None:
        for value in values:
            self.append(value)

    def __repr__(self) -> str:
        return f"{self.name}{self.arguments!r}"


def _stand_in(name: str) -> type[Inert]:
    return type("Inert", (Inert,), {"name": name})


_HARMLESS: dict[str, Callable[..., Any]] = {
    "_codecs.encode": lambda text, _: text.encode("latin-1"),  # Protocol 2 writes bytes in this way.
    **dict.fromkeys(("builtins.set", "__builtin__.set"), set),
    **dict.fromkeys(("builtins.frozenset", "__builtin__.frozenset"), frozenset),
    # These make a class, which the pickle may go on to instantiate.
    "fleet.train.script_names._named_or_copy": lambda name, _: _stand_in(name),
    "cloudpickle.cloudpickle._make_skeleton_class": lambda _, name, *__: _stand_in(name),
    "cloudpickle.cloudpickle._make_skeleton_enum": lambda _, name, *__: _stand_in(name),
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # A new function each time, since a pickle can set attributes of whatever it is given.
        if harmless := _HARMLESS.get(f"{module}.{name}"):
            return lambda *arguments: harmless(*arguments)
        return _stand_in(f"{module}.{name}")

    def persistent_load(self, identity: Any) -> Any:
        return identity


def load(file: IO[bytes]) -> Any:
    return _Unpickler(file).load()
