"""Builds the spec of a trial's job, including the resources that its config calls for."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from fleet.model.errors import SpecError
from fleet.system import pickles
from fleet.train.config import ScalingConfig
from fleet.train.trial_progress import METRIC_VARIABLE
from fleet.tune import script
from fleet.tune.experiment import Trial
from fleet.tune.resources import as_factory
from fleet.tune.schedulers.trial_scheduler import Gate

if TYPE_CHECKING:
    from fleet.model.spec import Gang, JobSpec


@dataclass(frozen=True)
class TrialResources(pickles.RenamedAttributes):
    """What each trial reserves, which may depend on its config."""

    fixed: dict[str, Any] = field(default_factory=dict)
    from_config: Callable[[dict[str, Any]], object] | None = None
    scaling: ScalingConfig | None = None
    """The trainer's ScalingConfig, which `config["scaling_config"]` may change."""

    def gang(self, config: dict[str, Any]) -> "Gang":
        from fleet.model.spec import Gang, parse_spec

        fields = self.fixed
        if self.from_config and (asked := self.from_config(config)) is not None:
            fields = bundle_fields(asked)
        elif self.scaling:
            fields = _scaled(self.scaling, config.get("scaling_config", {}))._fields()
        spec = parse_spec({"command": ["-"], **fields})
        return Gang.model_construct(**{name: getattr(spec, name) for name in Gang.model_fields})


class TrialSpecBuilder:
    """Builds trials' specs from the spec of their sweep."""

    def __init__(self, sweep_id: str, sweep: "JobSpec", resources: TrialResources, home: str) -> None:
        self.home = home
        """The storage that holds the trials' folders."""
        self.sweep_id, self._sweep, self._resources = sweep_id, sweep, resources
        self._same_gang = None if resources.from_config or resources.scaling else resources.gang({})

    def spec(self, trial: Trial, encoded: Mapping[str, Any], gate: Gate, borrowed: str | None) -> "JobSpec":
        from fleet.model import spec

        sweep = self._sweep
        part = spec.Trial(
            sweep=self.sweep_id,
            id=trial.trial_id,
            name=trial.trial_name.replace("\0", ""),
            params=json.dumps(encoded["params"]),
            pickled=encoded.get("pickled"),
            gate=None if gate is None else dict(gate),
            borrowed=borrowed is not None,
        )
        changes = {
            **dict(self._same_gang or self._resources.gang(trial.config)),
            "name": sweep.name or self.sweep_id,
            "command": sweep.command and script.fill(sweep.command, encoded["params"]),
            "start_from": borrowed or sweep.start_from,
        }
        if sweep.sweep and sweep.sweep.metric and "\0" not in sweep.sweep.metric:
            changes["env"] = {**sweep.env, METRIC_VARIABLE: sweep.sweep.metric}
        return sweep.model_copy(update={**changes, "sweep": None, "trial": part})


def bundle_fields(resources: object) -> dict[str, Any]:
    if isinstance(resources, ScalingConfig):
        raise SpecError("a ScalingConfig is for trainers; give a function or a class a dict such as {'cpu': 2}")
    factory = as_factory(resources)
    for name in factory.required_resources:
        if meant := re.fullmatch(r"num_([cg]pu)s?|([cg]pu)s", name.lower()):
            raise SpecError(f"{name!r} would be taken for a custom resource; write {meant[1] or meant[2]!r}")
    head, *helpers = [{}, *factory.bundles] if factory.head_bundle_is_empty else factory.bundles
    return {
        "cpus_per_worker": head.pop("CPU", 0),
        "gpus_per_worker": head.pop("GPU", 0),
        "memory_per_worker": int(head.pop("memory", 0)),
        "resources_per_worker": head,
        "helpers": helpers,
        "placement": factory.strategy,
    }


def _scaled(base: ScalingConfig, changes: object) -> ScalingConfig:
    if isinstance(changes, ScalingConfig):
        return changes
    if not isinstance(changes, Mapping) or changes.keys() - vars(base).keys():
        raise SpecError(f"scaling_config should be a ScalingConfig, or a dict of its arguments (got {changes!r})")
    return ScalingConfig(**{**vars(base), **changes})
