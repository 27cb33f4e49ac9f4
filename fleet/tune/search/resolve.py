"""Drawing every domain of a space. A `sample_from` runs once, when it is first needed, so their order is free."""

import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fleet.model.errors import SpecError
from fleet.tune.search.sample import Domain, Function
from fleet.tune.search.seeds import seeded_globals
from fleet.tune.search.space import is_dimension, is_grid
from fleet.tune.search.tree import Path, at, find, name, put

_SAMPLED = "(the value being sampled)"


def resolve(space: dict[Any, Any], seed: str) -> dict[str, Any]:
    """A config from a space that has no grids left."""
    drawing = _Drawing(space)
    # A generator for each dimension, so that adding a parameter leaves the others' values as they were.
    changes = {
        path: drawing.draw(domain, path, random.Random(f"{seed}:{name(path)}"))
        for path, domain in find(space, is_dimension)
    }
    drawing.config = put(space, changes)
    return dict(drawing.settled(()))


def resolve_one(domain: Domain, config: Mapping[Any, Any], rng: random.Random) -> Any:
    drawing = _Drawing(dict(config))
    drawing.config[_SAMPLED] = drawing.draw(domain, (_SAMPLED,), rng)
    return drawing.settled((_SAMPLED,))


class _Drawing:
    """A config in the making: everything is drawn but the functions that are `waiting`."""

    def __init__(self, config: dict[Any, Any]) -> None:
        self.config = config
        self.waiting: dict[Path, tuple[Function, random.Random]] = {}
        self.running: list[Path] = []

    def draw(self, node: Any, path: Path, rng: random.Random) -> Any:
        changes = {}
        for below, domain in find(node, is_dimension):
            if is_grid(domain):
                raise SpecError(
                    f"{name(path + below)!r} is a grid_search inside a choice or a sample_from, so the trials "
                    "cannot be counted; nest it in another grid_search, or make it a choice"
                )
            if isinstance(domain, Function):
                self.waiting[path + below] = domain, random.Random(rng.getrandbits(64))
            else:
                changes[below] = self.draw(domain.draw(rng), path + below, rng)
        return put(node, changes)

    def settled(self, path: Path) -> Any:
        """The plain value at `path`, with nothing left to draw in it."""
        while inside := next((other for other in self.waiting if other[: len(path)] == path), None):
            self._call(inside)
        return at(self.config, path)

    def seen(self, path: Path) -> Any:
        """The value at `path` for a function to read, with no more drawn than that takes."""
        while path in self.waiting:
            self._call(path)
        node = at(self.config, path)
        if isinstance(node, dict):
            return _DictView(self, path)
        if any(other[: len(path)] == path for other in self.running):
            return _ListView(self, path)
        return self.settled(path)

    def _call(self, path: Path) -> None:
        if path in self.running:
            cycle = " -> ".join(map(name, [*self.running[self.running.index(path) :], path]))
            raise SpecError(f"sample_from functions read each other in a cycle ({cycle}); let one of them stand alone")
        function, rng = self.waiting[path]
        self.running.append(path)
        try:
            with seeded_globals(rng):
                value = function.func(self.seen(())) if function.takes_config else function.func()
            views = find(value, lambda node: isinstance(node, _DictView | _ListView))
            value = put(value, {below: self.settled(view._path) for below, view in views})
        except _UnknownError as error:
            raise SpecError(f"the sample_from of {name(path)!r} reads {error.args[0]}") from None
        except Exception as error:
            error.add_note(f"in the sample_from of {name(path)!r}")
            raise
        finally:
            self.running.pop()
        del self.waiting[path]
        self.config = put(self.config, {path: self.draw(value, path, rng)})


class _UnknownError(KeyError, AttributeError):
    """Both, so that a function can catch it, or give `getattr` a default."""


class _DictView(dict[Any, Any]):
    """A dict of the config, read by key or by attribute. The outermost is also its own `config`, as a spec is."""

    def __init__(self, drawing: _Drawing, path: Path) -> None:
        super().__init__(at(drawing.config, path))
        self._drawing, self._path = drawing, path

    def __getitem__(self, key: Any) -> Any:
        if key in self:
            return self._drawing.seen((*self._path, key))
        if key == "config" and not self._path:
            return self
        known = ", ".join(str(own) for own in self if own != _SAMPLED) or "nothing"
        raise _UnknownError(f"{name((*self._path, key))!r}, which is not in the space; at that level it has {known}")

    def __getattribute__(self, key: str) -> Any:
        # A parameter comes before a method of the same name, such as `values`.
        if key.startswith("_") or (key not in self and hasattr(dict, key)):
            return super().__getattribute__(key)
        return self[key]

    def __iter__(self) -> Iterator[Any]:
        # Unless this is overridden, `dict(view)` and `**view` read the undrawn values without asking __getitem__.
        return super().__iter__()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self._drawing.settled(self._path),)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def values(self) -> Any:
        return [self[key] for key in self]

    def items(self) -> Any:
        return [(key, self[key]) for key in self]

    def copy(self) -> dict[Any, Any]:
        return {key: self[key] for key in self}


class _ListView(Sequence[Any]):
    """The list that the running function is itself in, and so cannot be given whole."""

    def __init__(self, drawing: _Drawing, path: Path) -> None:
        self._drawing, self._path = drawing, path

    def __len__(self) -> int:
        return len(at(self._drawing.config, self._path))

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        return (
            [self[each] for each in chosen] if isinstance(chosen, range) else self._drawing.seen((*self._path, chosen))
        )
