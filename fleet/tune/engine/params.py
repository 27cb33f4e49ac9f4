"""Encodes trials' configs for the journal and for trials' specs.

Whatever in a space is not small, plain data (a function, a class, an array) is stored once, with the sweep. Configs and
snapshots refer to such an object by its place in the space, so that a restore can put another object in that place.
"""

import base64
import io
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

from fleet.model import limits
from fleet.model.errors import SpecError
from fleet.system import pickles
from fleet.train import pickling
from fleet.tune.search.sample import Categorical, Domain

_SMALL = 1000
"""The most items that a list, or characters that a text, can have and still be copied into each config."""


class SpaceObjects:
    def __init__(self, space: Mapping[str, Any]) -> None:
        self._by_place = dict(_places(space, ""))
        self._index()

    def __setstate__(self, by_place: dict[str, object]) -> None:
        self._by_place = by_place
        self._index()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the objects that configs refer to, since a trial needs no others."""
        return SpaceObjects, ({},), {place: self._by_place[place] for place in self.places} or None

    @property
    def places(self) -> list[str]:
        """The places of the objects that are not plain data."""
        return list(self._by_identity.values())

    def dumps(self, value: object) -> bytes:
        place_of = (lambda item: self._by_identity.get(id(item))) if self._by_identity else None
        return pickling.with_source(value, place_of)

    def loads(self, data: bytes) -> Any:
        by_place = self._by_place

        class Unpickler(pickles.Unpickler):
            def persistent_load(self, place: str) -> object:
                return by_place[place]

        return Unpickler(io.BytesIO(data)).load()

    def encode(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Return the config as JSON under `params`, and also under `pickled` if JSON cannot hold it exactly."""
        shown = self.shown(config)
        encoded = {"params": shown}
        if not _is_same(shown, config):
            try:
                encoded["pickled"] = base64.b64encode(self.dumps(config)).decode()
            except Exception as error:
                trail, _ = pickling.culprit({"config": config})
                raise pickling.PicklingError(f"a trial's {trail} cannot be pickled: {error}") from None
        if (size := len(json.dumps(encoded))) > limits.CONFIG_BYTES:
            raise SpecError(
                f"a trial's config comes to {limits.size(size)}, over the limit of {limits.size(limits.CONFIG_BYTES)}; "
                "pass large values with tune.with_parameters, or put them in a file"
            )
        return encoded

    def decode(self, params: Mapping[str, Any], pickled: str | None) -> dict[str, Any]:
        return dict(self.loads(base64.b64decode(pickled)) if pickled else json.loads(json.dumps(params)))

    def shown(self, value: Any) -> Any:
        """Return the value as JSON data, with a name in place of anything that JSON cannot hold."""
        if id(value) in self._by_identity and isinstance(value, str | list | tuple):
            return f"<{type(value).__name__} of {len(value)}>"
        if isinstance(value, Mapping):
            return {str(key): self.shown(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.shown(item) for item in value]
        if _is_scalar(value):
            return value
        if hasattr(value, "tolist") and isinstance(shape := getattr(value, "shape", None), tuple):
            if math.prod(shape) > _SMALL:
                return f"<{type(value).__name__} {tuple(shape)}>"
            return json.loads(json.dumps(value.tolist(), default=str))
        text = getattr(value, "__name__", None) or str(value)
        return (
            text if isinstance(text, str) and len(text) < 200 and " at 0x" not in text else f"<{type(value).__name__}>"
        )

    def _index(self) -> None:
        self._by_identity = {id(value): place for place, value in self._by_place.items() if not _is_copied(value)}


def _places(value: object, place: str) -> Iterator[tuple[str, object]]:
    inside = value.categories if isinstance(value, Categorical) else value
    if type(inside) is dict:
        for key, item in inside.items():
            yield from _places(item, f"{place}[{key!r}]")
    elif isinstance(inside, list | tuple) and (
        place.endswith("['grid_search']") or inside is not value or _is_copied(inside)
    ):
        for position, item in enumerate(inside):
            yield from _places(item, f"{place}[{position}]")
    elif not isinstance(value, Domain):
        yield place, value


def _is_scalar(value: object) -> bool:
    return value is None or type(value) in (bool, int, float, str)


def _is_copied(value: Any) -> bool:
    return len(value) <= _SMALL if type(value) in (str, list, tuple) else _is_scalar(value)


def _is_same(shown: Any, value: Any) -> bool:
    if type(shown) is not type(value):
        return False
    if isinstance(shown, dict):
        return list(shown) == list(value) and all(_is_same(shown[key], value[key]) for key in shown)
    return all(map(_is_same, shown, value)) if isinstance(shown, list) else shown is value
