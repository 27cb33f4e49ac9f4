"""Finding out whether ranks were given the same data, or a share each.

Nothing about a dataset or a sampler says so reliably: it may have been built with its rank's files, or ask for the rank
as it runs. So the first and the last rank publish fingerprints of their first items, and every rank compares the two.
"""

import collections
import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal, cast

import torch.distributed as dist

from fleet.system.activity import call_site
from fleet.train import rejoining, session
from fleet.train.link import Link
from fleet.train.torch import group_store, parallel_models
from fleet.train.torch.fingerprints import Digest, fingerprint

Relation = Literal["same", "reordered", "different", "alone", "unexplained"]
"""With "unexplained", the items differ although they come from datasets that are alike."""

CALL_SITE_DEPTH = 2
"""How many frames name a loader's line. One helper often builds or iterates all of a program's loaders."""

_MOST_ITEMS, _MOST_BYTES, _MOST_FIELDS = 256, 64 << 20, 32
_ALONE_AFTER_S = 60.0
"""How long rank 0 waits for the last rank to prepare a loader, before it concludes that no other rank will."""
_OTHER_LINE_AFTER_S = 10.0
"""How long to wait for a loader from the same line, before accepting one that a rank prepared on another."""

_detectors_made: collections.Counter[str] = collections.Counter()


@dataclass
class Preview:
    fingerprints: list[str]
    length: int | None = None
    fields: dict[str, list[str]] = field(default_factory=dict, compare=False)
    """For each field of the items, its values: see `_summary`."""
    is_cut_short: bool = field(default=False, compare=False)
    origin: Sequence[str] | None = field(default=None, compare=False)
    """See `dataset_inspection.Origin`."""

    @classmethod
    def of(cls, items: Iterable[Any], length: int | None, keep: list[Any] | None = None) -> "Preview":
        """Reads the first few items, and appends them to `keep`."""
        fingerprints, total = [], 0
        fields: dict[str, list[str]] = {}
        for item in items:
            digest = Digest(item)
            fingerprints.append(digest.text)
            total += digest.size
            for name, value in _fields(item):
                fields.setdefault(name, []).append(_summary(value))
            if keep is not None:
                keep.append(item)
            if len(fingerprints) == _MOST_ITEMS or total > _MOST_BYTES:
                return cls(fingerprints, length, fields, is_cut_short=True)
        return cls(fingerprints, length, fields)

    def compare(self, other: "Preview") -> Relation:
        if self == other:
            return "same"
        ours, theirs = set(self.fingerprints), set(other.fingerprints)
        # Items that repeat, such as labels, are common to different shares too.
        distinct = len(ours) == len(self.fingerprints) == len(other.fingerprints) == len(theirs)
        overlap = 2 * len(ours & theirs) > len(ours)
        if self.length != other.length:
            return "different"
        if distinct and overlap:
            return "reordered"
        return "unexplained" if self.origin and other.origin and self.origin[0] == other.origin[0] else "different"

    def fields_unlike(self, other: "Preview") -> set[str]:
        count = min(len(self.fingerprints), len(other.fingerprints))
        names = self.fields.keys() | other.fields.keys()
        return {name for name in names if self.fields.get(name, [])[:count] != other.fields.get(name, [])[:count]}


def _is_counter(values: list[str]) -> bool:
    return all(map(str.isdecimal, values)) and sorted(values, key=int) == values


def _is_periodic(values: list[str]) -> bool:
    return any(values[period:] == values[:-period] for period in range(1, len(values) // 2 + 1))


def _fields(item: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(item, Mapping | tuple | list) and len(item) <= _MOST_FIELDS and name.count("/") < 2:
        for key, value in item.items() if isinstance(item, Mapping) else enumerate(item):
            yield from _fields(value, f"{name}/{key}")
    else:
        yield name, item


def _summary(value: Any) -> str:
    """A whole number as it is, and anything else as a hash, which begins with ~ for floating-point values."""
    kind = str(getattr(value, "dtype", type(value).__name__))
    if re.fullmatch(r"(torch\.)?u?int\d*", kind) and not getattr(value, "ndim", 0):
        return str(int(value))
    return ("~" if "float" in kind else "#") + fingerprint(value)


class ShardDetector:
    """Compares the first and the last rank's previews. Only `relation` waits, so ranks may prepare loaders in turn.

    Loaders are matched by the line that prepared them, since rank 0 may have some that the others lack. Where ranks
    take different branches to prepare one, they are matched by their order.
    """

    def __init__(self, kind: type, rank: int, world_size: int, preview: Callable[[], Preview]) -> None:
        self._rank, self._last = rank, world_size - 1
        self._by_line, self._by_order = _next_key(call_site(CALL_SITE_DEPTH)), _next_key(kind.__name__)
        self._in_store = dist.is_initialized()
        self._differing: set[str] = set()
        """The fields in which the two ranks' items differ, once they have been compared."""
        self._seeds_differ = False
        current = session.current()
        is_repeated = bool(current and current.link.set_up.is_alone)  # By a replacement, which is given the verdict.
        if current and is_repeated and current.link.set_up.is_over:
            rejoining.give_up(current.link, "the program has prepared a loader after it made its Recoverable")
        if self._in_store and rank == self._last and not is_repeated:
            group_store.get().set(f"{self._by_line}/begun", "")
        text = json.dumps(asdict(preview()))  # Every rank reads, so that any side effect is the same on all.
        if rank not in (0, self._last) or is_repeated:
            return
        if self._in_store:
            group_store.get().multi_set([f"{self._by_line}/{rank}", f"{self._by_order}/{rank}"], [text, text])
        else:
            _link().tell("post", topic=f"{self._by_order}/{rank}", text=text)

    @staticmethod
    def is_possible() -> bool:
        current = session.current()
        return dist.is_initialized() or bool(current and not current.simulated)

    def verdict(self, find: Callable[[], Relation]) -> Relation:
        """What `find` gives, which must be the same on all ranks. A replacement gets it from its peers."""
        current = session.current()
        return current.link.set_up.agreed(find, self._by_order) if current else find()

    def relation(self) -> Relation:
        if not self._in_store:
            return self._compare(_link().ask("read", topic=name)[0] for name in self._names(self._by_order))
        relation = self._wait(store := group_store.get())
        alone = store.compare_set(f"{self._by_line}/users", "", "one" if relation == "alone" else "all") == b"one"
        if alone and self._rank > 0:
            raise RuntimeError(
                f"rank 0 began this loader long before rank {self._last} had prepared it, and is reading all of it; "
                "call fleet.train.collective.barrier() after prepare_data_loader"
            )
        return "alone" if alone else relation

    def explain(self, once: Preview, again: Preview) -> Relation:
        """Why the ranks' items differ, judged by two reads on this rank. Unseeded noise differs between those too."""
        unseeded = once.fields_unlike(again)
        noisy = unseeded | self._differing if self._seeds_differ else unseeded
        if not noisy or any(len(set(once.fields.get(name, ()))) > 1 for name in self._differing - noisy):
            return "different"
        # Made-up samples often have labels that go round, which say nothing about where the other fields came from.
        stable = [values for name, values in once.fields.items() if name not in noisy and len(set(values)) > 1]
        stable = [values for values in stable if not (self._seeds_differ and _is_periodic(values))]
        # Whole numbers or text that change beside a mere counter may be new samples, as from an outside queue.
        only_floats_differ = all(value.startswith("~") for name in noisy for value in once.fields.get(name, [""]))
        if self._differing <= noisy and any(only_floats_differ or not _is_counter(values) for values in stable):
            return "same"
        # A stream with a seed of its own draws its own samples. So does one with no end in sight, or it has a queue.
        draws_its_own = self._seeds_differ or (once.length is None and once.is_cut_short)
        return "different" if draws_its_own else "unexplained"

    def agree(self, relation: Relation) -> Relation:
        """Make all ranks use the answer of the first rank that gives one."""
        if not self._in_store:
            return relation
        return cast(Relation, group_store.get().compare_set(f"{self._by_line}/agreed", "", relation).decode())

    def _wait(self, store: Any) -> Relation:
        since, pause = time.monotonic(), 0.005
        patience = _ALONE_AFTER_S * (10 if parallel_models.set_up_to_train() else 1)
        while not store.check(self._names(self._by_line)):
            waited, coming = time.monotonic() - since, store.check([f"{self._by_line}/begun"])
            if store.check(self._names(self._by_order)):
                relation = self._compare(store.multi_get(self._names(self._by_order)))
                if relation == "same" or (waited > _OTHER_LINE_AFTER_S and not (coming and self._rank == 0)):
                    return relation
            elif self._rank == 0 and waited > patience and not coming:
                return "alone"
            elif waited > store.timeout.total_seconds():
                raise TimeoutError(
                    f"ranks 0 and {self._last} have not both prepared this loader; if only some ranks use it, "
                    "pass add_dist_sampler=False to prepare_data_loader"
                )
            time.sleep(pause)
            pause = min(2 * pause, 0.5)
        return self._compare(store.multi_get(self._names(self._by_line)))

    def _names(self, key: str) -> list[str]:
        return [f"{key}/0", f"{key}/{self._last}"]

    def _compare(self, texts: Iterable[str | bytes]) -> Relation:
        first, last = (Preview(**json.loads(text)) for text in texts)
        self._differing, self._seeds_differ = first.fields_unlike(last), first.origin != last.origin
        return first.compare(last)


def start_afresh() -> None:
    """The ranks have a new default group, and a replacement has not made all the detectors that its peers have."""
    _detectors_made.clear()


def _next_key(name: str) -> str:
    _detectors_made[name] += 1
    return f"preview/{name}/{_detectors_made[name]}"


def _link() -> Link:
    current = session.current()
    assert current
    return current.link
