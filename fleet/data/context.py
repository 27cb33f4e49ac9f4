"""Options for reading datasets."""

import math
import os
from dataclasses import dataclass, field
from typing import ClassVar, Self

_AMOUNTS = ("cpu", "gpu", "object_store_memory")


@dataclass(frozen=True)
class ExecutionResources:
    """Amounts for all ranks together. `object_store_memory` is the bytes that they may hold in read-ahead."""

    cpu: float = 0
    gpu: float = 0
    object_store_memory: float = 0

    def __post_init__(self) -> None:
        for name in _AMOUNTS:
            if not (getattr(self, name) or 0) >= 0:
                raise ValueError(f"{name} must be 0 or more, not {getattr(self, name)!r}")
            object.__setattr__(self, name, getattr(self, name) or 0)

    @classmethod
    def for_limits(
        cls, cpu: float | None = None, gpu: float | None = None, object_store_memory: float | None = None
    ) -> Self:
        """No limit on whatever is not given."""
        return cls(*(math.inf if amount is None else amount for amount in (cpu, gpu, object_store_memory)))

    @classmethod
    def zero(cls) -> Self:
        return cls()

    def add(self, other: "ExecutionResources") -> "ExecutionResources":
        return ExecutionResources(*(getattr(self, name) + getattr(other, name) for name in _AMOUNTS))


@dataclass
class ExecutionOptions:
    resource_limits: ExecutionResources = field(default_factory=ExecutionResources.for_limits)
    exclude_resources: ExecutionResources = field(default_factory=ExecutionResources)
    preserve_order: bool = False
    """Without it, one transform process's rows may overtake another's. With one process, order is always kept."""
    verbose_progress: bool = False

    def __setattr__(self, name: str, value: object) -> None:
        if name not in self.__dataclass_fields__:
            raise AttributeError(f"there is no option {name!r}; the options are {list(self.__dataclass_fields__)}")
        if name == "resource_limits" and isinstance(value, ExecutionResources):
            # Readers cannot run on nothing, so an amount that was left out is not a limit.
            value = ExecutionResources.for_limits(*(getattr(value, amount) or None for amount in _AMOUNTS))
        super().__setattr__(name, value)

    def is_resource_limits_default(self) -> bool:
        return self.resource_limits == ExecutionResources.for_limits()


@dataclass(slots=True)
class DataContext:
    execution_options: ExecutionOptions = field(default_factory=ExecutionOptions)
    _current: ClassVar["DataContext | None"] = None

    @property
    def enable_progress_bars(self) -> bool:
        """Ray's name for `execution_options.verbose_progress`."""
        return self.execution_options.verbose_progress

    @enable_progress_bars.setter
    def enable_progress_bars(self, wanted: bool) -> None:
        self.execution_options.verbose_progress = wanted

    @staticmethod
    def get_current() -> "DataContext":
        """This process's. A dataset takes a copy when it is made, and a trainer when it is."""
        DataContext._current = DataContext._current or DataContext()
        return DataContext._current


@dataclass(frozen=True)
class ReaderBudget:
    """What one of `ranks` readers may use, on machines with `cpus` in all."""

    processes: int
    prefetch_bytes: float

    @classmethod
    def of(cls, options: ExecutionOptions, cpus: float, ranks: int) -> Self:
        limits, excluded = options.resource_limits, options.exclude_resources
        usable = (cpus if math.isinf(limits.cpu) else limits.cpu) - excluded.cpu
        memory = limits.object_store_memory
        if math.isinf(memory) and excluded.object_store_memory:
            memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return cls(max(1, int(usable / ranks)), (memory - excluded.object_store_memory) / ranks)
