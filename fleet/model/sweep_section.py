"""The shape of the `sweep` section in a job file or a queue message. `fleet.launch.sweeps` builds what it names."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationError

from fleet.model.errors import FieldError
from fleet.model.fields import Amount, Model, Seconds, Text, Whole, explained

Count = Annotated[Whole, Field(ge=1)]
Part = str | dict[str, Any]
Mode = Literal["min", "max"]

_MODES: tuple[Mode, ...] = ("min", "max")


class SweepSection(Model):
    space: dict[str, Any] = {}
    metric: Text | None = None
    mode: Mode | None = None
    num_samples: Annotated[Whole, Field(ge=-1)] = 1
    max_concurrent_trials: Count | None = None
    max_pending_trials: Count | None = None
    time_budget_s: Seconds | None = None
    searcher: Part | None = None
    scheduler: Part | None = None
    stop: dict[Text, float] = {}
    stopper: Part | None = None
    fail_fast: bool = False
    needs_success: bool = True
    """The sweep fails if all of its trials do."""
    restore: Text | None = None
    """The id or the path of a sweep to restore."""
    errored: Literal["resume", "restart"] | None = None
    """What a restore does with the sweep's failed trials."""
    callbacks: list[Part] = []
    bundles: list[dict[Text, Amount]] = []
    """Resources to reserve in addition to the job's own, for `tune.get_executor()`."""

    def ranking(self) -> tuple[str | None, Mode | None]:
        """The metric and the mode that rank trials, as far as the text says. A user's class may have its own."""
        for part in ({"metric": self.metric}, self.scheduler, self.searcher):
            if isinstance(part, dict) and isinstance(part.get("metric"), str):
                return part["metric"], next((mode for mode in _MODES if mode == part.get("mode")), self.mode)
        return None, self.mode


def split(given: Mapping[str, Any]) -> tuple[dict[str, Any], SweepSection | None]:
    """Separate the keys that describe the job, or each trial, from the `sweep` section."""
    fields = dict(given)
    if (section := fields.pop("sweep", None)) is None:
        return fields, None
    if fields.get("params"):
        raise FieldError([(("params",), "a sweep's trials get no params; put constants in sweep.space")])
    for name in ("function", "helpers"):
        if fields.pop(name, None):
            raise FieldError([((name,), f"a sweep runs a command, and takes no {name}")])
    try:
        sweep = SweepSection.model_validate(section)
    except ValidationError as error:
        raise explained(error, SweepSection.model_fields, ("sweep",)) from None
    if sweep.stop and sweep.stopper:
        raise FieldError([(("sweep",), "give sweep.stop or sweep.stopper, but not both")])
    if sweep.errored and not sweep.restore:
        raise FieldError([(("sweep",), "sweep.errored is for a sweep that sweep.restore names")])
    if sweep.mode and sweep.metric == fields.get("checkpoint_score"):
        fields.setdefault("checkpoint_order", sweep.mode)
    return fields, sweep
