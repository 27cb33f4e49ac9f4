"""Small functions that programs import from Ray's utility modules."""

import json
import tempfile
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from fleet.model.metrics import flatten
from fleet.tune.search import BasicVariantGenerator, space, tree
from fleet.tune.search.dimension import GRID, is_grid
from fleet.tune.trainable import Trainable

_Values = list[tuple[tree.Path, Any]]


def annotation(*args: Any, **_: Any) -> Any:
    """A decorator that only documents, with or without arguments."""
    return args[0] if args and callable(args[0]) else lambda decorated: decorated


def flatten_dict(dt: Mapping[str, Any], delimiter: str = "/", prevent_delimiter: bool = False) -> dict[str, Any]:
    if prevent_delimiter:
        for path in flatten(dt, separator="\0"):
            if delimiter in path:
                raise ValueError(
                    f"the key {path.split(chr(0))[-1]!r} or one above it holds the delimiter {delimiter!r}"
                )
    return flatten(dt, separator=delimiter)


def unflatten_dict(dt: Mapping[str, Any], delimiter: str = "/") -> dict[str, Any]:
    return dict(tree.put({}, {tuple(key.split(delimiter)): value for key, value in dt.items()}))


def pretty_print(result: Mapping[str, Any], exclude: Collection[str] | None = None) -> str:
    import yaml

    shown = {
        key: value for key, value in result.items() if value is not None and key not in ("config", *(exclude or ()))
    }
    return yaml.safe_dump(json.loads(json.dumps(shown, default=str)))


def parse_spec_vars(spec: Mapping[str, Any]) -> tuple[_Values, _Values, _Values]:
    """The space's constants, domains and grids, each with its path."""
    varying = space.dimensions(spec).items()
    return (
        list(space.constants(spec).items()),
        [(path, each) for path, each in varying if not is_grid(each)],
        [(path, each[GRID]) for path, each in varying if is_grid(each)],
    )


def generate_variants(
    unresolved_spec: Mapping[str, Any], constant_grid_search: bool = False, random_state: Any = None
) -> Iterator[tuple[dict[tree.Path, Any], dict[str, Any]]]:
    """Each config of one pass over the space, after the values that were chosen for it."""
    searcher = BasicVariantGenerator(constant_grid_search=constant_grid_search, random_state=random_state)
    searcher.set_search_properties(None, None, dict(unresolved_spec))
    while isinstance(suggestion := searcher.suggest(""), dict):
        config = space.complete(unresolved_spec, suggestion)
        yield {path: tree.at(config, path) for path in space.dimensions(unresolved_spec)}, config


def validate_save_restore(trainable_cls: type[Trainable], config: dict[str, Any] | None = None) -> bool:
    """Check, in this process, that a second instance can go on from the first one's checkpoint."""
    first, second = trainable_cls(config), trainable_cls(config)
    try:
        first.train()
        with tempfile.TemporaryDirectory() as folder:
            second.restore(first.save(folder))
        second.train()
    finally:
        first.stop()
        second.stop()
    return True
