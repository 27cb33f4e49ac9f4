"""Drawing every domain of a space. A `sample_from` runs once, when it is first needed, so their order is free."""

import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fleet.model.errors import SpecError
from fleet.tune.search.dimension import Computed, Drawn, is_dimension, is_grid
from fleet.tune.search.seeds import seeded_globals
from fleet.tune.search.tree import Path, at, find, name, put

_SAMPLED = "(the value being sampled)"


def resolve(space: dict[Any, Any], seed: str) -> dict[str, Any]:
    """A config from a space that has no grids left."""
    resolver = _Resolver(space)
    # A generator for each dimension, so that adding a parameter leaves the others' values as they were.
    changes = {
        path: resolver.draw(domain, path, random.Random(f"{seed}:{name(path)}"))
        for path, domain in find(space, is_dimension)
    }
    resolver.config = put(space, changes)
    return dict(resolver.resolved(()))


def resolve_one(domain: Drawn, config: Mapping[Any, Any], rng: random.Random) -> Any:
    resolver = _Resolver(dict(config))
    resolver.config[_SAMPLED] = resolver.draw(domain, (_SAMPLED,), rng)
    return resolver.resolved((_SAMPLED,))


class _Resolver:
    """Holds a partly drawn config. The `sample_from` functions that have not yet run are in `waiting`."""

    def __init__(self, config: dict[Any, Any]) -> None:
        self.config = config
        self.waiting: dict[Path, tuple[Computed, random.Random]] = {}
        self.running: list[Path] = []

    def draw(self, node: Any, path: Path, rng: random.Random) -> Any:
        changes = {}
        for below, domain in find(node, is_dimension):
            if is_grid(domain):
                raise SpecError(
                    f"{name(path + below)!r} is a grid_search inside a choice or a sample_from, so the trials "
                    "cannot be counted; nest it in another grid_search, or make it a choice"
                )
            if isinstance(domain, Computed):
                self.waiting[path + below] = domain, random.Random(rng.getrandbits(64))
            else:
                changes[below] = self.draw(domain.draw(rng), path + below, rng)
        return put(node, changes)

    def resolved(self, path: Path) -> Any:
        """The plain value at `path`, with nothing left to draw in it."""
        while inside := next((other for other in self.waiting if other[: len(path)] == path), None):
            self._call(inside)
        return at(self.config, path)

    def view(self, path: Path) -> Any:
        """The value at `path` for a function to read, with no more drawn than that takes."""
        while path in self.waiting:
            self._call(path)
        node = at(self.config, path)
        if isinstance(node, dict):
            return _DictView(self, path)
        if any(other[: len(path)] == path for other in self.running):
            return _ListView(self, path)
        return self.resolved(path)

    def _call(self, path: Path) -> None:
        if path in self.running:
            cycle = " -> ".join(map(name, [*self.running[self.running.index(path) :], path]))
            raise SpecError(f"sample_from functions read each other in a cycle ({cycle}); let one of them stand alone")
        function, rng = self.waiting[path]
        self.running.append(path)
        try:
            with seeded_globals(rng):
                value = function.func(self.view(())) if function.takes_config else function.func()
            views = find(value, lambda node: isinstance(node, _DictView | _ListView))
            value = put(value, {below: self.resolved(view._path) for below, view in views})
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
    """A missing parameter. It has both bases so that a function can catch either, or give `getattr` a default."""


class _DictView(dict[Any, Any]):
    """A dict of the config, read by key or by attribute. The outermost is also its own `config`, as a spec is."""

    def __init__(self, resolver: _Resolver, path: Path) -> None:
        super().__init__(at(resolver.config, path))
        self._resolver, self._path = resolver, path

    def __getitem__(self, key: Any) -> Any:
        if key in self:
            return self._resolver.view((*self._path, key))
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
        return dict, (self._resolver.resolved(self._path),)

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

    def __init__(self, resolver: _Resolver, path: Path) -> None:
        self._resolver, self._path = resolver, path

    def __len__(self) -> int:
        return len(at(self._resolver.config, self._path))

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        return (
            [self[each] for each in chosen] if isinstance(chosen, range) else self._resolver.view((*self._path, chosen))
        )
