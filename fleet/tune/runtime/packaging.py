"""Turns a trainable and a space into a sweep that is ready to submit, and checks all that can be checked first."""

import dataclasses
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from fleet.client.backend import PackedJob
from fleet.client.display import console
from fleet.client.submission import submitting
from fleet.model.errors import SpecError
from fleet.model.metrics import flatten
from fleet.model.spec import Gang, Sweep
from fleet.train import log_setup, pickling, session
from fleet.train.config import CheckpointConfig, RunConfig, ScalingConfig, refuse
from fleet.train.trainer import DataParallelTrainer
from fleet.tune import script
from fleet.tune.binding import Bound, can_save, is_class
from fleet.tune.engine.definition import Definition
from fleet.tune.engine.params import SpaceObjects
from fleet.tune.engine.trial_spec import TrialResources, bundle_fields
from fleet.tune.runtime import trial_runner
from fleet.tune.search import space as spaces
from fleet.tune.search.basic_variant import BasicVariantGenerator
from fleet.tune.trainable import defines

_SAMPLES_CHECKED = 64
_TRAINERS_KEYS = ("train_loop_config", "scaling_config")


def space_for(bound: Bound, given: Mapping[str, Any] | None) -> dict[str, Any]:
    spaces.check({} if given is None else given)
    space = dict(given or {})
    # Other parameters than strings are usually data, which may quote any URL.
    texts = [value for value in bound.parameters.values() if isinstance(value, str)]
    pickling.refuse_credentials(param_space=space, with_parameters=texts)
    if isinstance(bound.trainable, DataParallelTrainer):
        pickling.refuse_credentials(train_loop_config=bound.trainable.train_loop_config)
        if unknown := space.keys() - _TRAINERS_KEYS:
            key = min(unknown, key=str)
            raise SpecError(
                f"a trainer's param_space may hold 'train_loop_config' and 'scaling_config', not {key!r}; write "
                f"{{'train_loop_config': {{{key!r}: ...}}}}"
            )
        if isinstance(scaling := space.get("scaling_config"), ScalingConfig):
            space["scaling_config"] = {name: value for name, value in vars(scaling).items() if value is not None}
    return space


def resources_of(bound: Bound) -> TrialResources:
    inner = bound.trainable
    if isinstance(inner, DataParallelTrainer):
        return TrialResources(scaling=inner.scaling_config)
    options = inner.options if isinstance(inner, script.Script) else {}
    fixed = {name: value for name, value in options.items() if name in Gang.model_fields}
    if bound.resources is not None and fixed:
        raise SpecError(f"the Script has {sorted(fixed)} and with_resources as well; give one or the other")
    if callable(bound.resources):
        return TrialResources(from_config=bound.resources)
    if bound.resources is not None:
        return TrialResources(bundle_fields(bound.resources))
    if is_class(inner) and defines(inner, "default_resource_request"):
        return TrialResources(from_config=inner.default_resource_request)
    return TrialResources(fixed)


def pack(bound: Bound, definition: Definition, earlier: list[str], start_from: str | None) -> PackedJob:
    metric, mode, trials = outline(definition)
    run = _with_score_order(definition.run_config, metric, mode)
    objects, reuse = SpaceObjects(definition.space), definition.tune_config.reuse_actors
    packed = _pack_trainable(bound, run, objects, start_from or run.start_from, reuse=reuse)
    gangs = dry_run(definition, packed.spec.command)
    blob = pickling.dumps(the_sweep=definition)
    sweep = Sweep(
        blob=submitting.digest(blob),
        python="{}.{}".format(*sys.version_info),
        import_path=packed.import_path,
        metric=metric,
        mode=mode,
        trials=trials,
        gangs=gangs,
        earlier=earlier,
    )
    spec = packed.spec.model_copy(update={**dict(gangs[0] if gangs else {}), "sweep": sweep})
    return dataclasses.replace(packed, spec=spec, blobs={**packed.blobs, "sweep": blob})


def outline(definition: Definition) -> tuple[str | None, Any, int | None]:
    """Return the metric and the mode that rank the trials, and how many trials there will be if that is known."""
    algorithms, tuning = SpaceObjects(definition.space).loads(definition.algorithms), definition.tune_config
    ranked_by = next(
        (by for by in (tuning, algorithms.scheduler, algorithms.searcher) if isinstance(by.metric, str)), tuning
    )
    return ranked_by.metric, ranked_by.mode or tuning.mode, algorithms.searcher.total_trials(tuning.num_samples)


def dry_run(definition: Definition, command: list[str] | None) -> list[Gang]:
    """Draw some configs, so that errors in them show before submission. Return the gangs that they need."""
    objects = SpaceObjects(definition.space)
    gangs = {}
    for config in _samples(definition, own_space=objects.loads(definition.algorithms).searcher.adaptive):
        encoded = objects.encode(config)
        if command:
            _check_for_script(command, config, encoded)
        gang = definition.resources.gang(config)
        gangs[gang.model_dump_json()] = gang
    if not (gangs or definition.resources.from_config):
        gangs[""] = definition.resources.gang({})
    return list(gangs.values())


def _with_score_order(run: RunConfig, metric: str | None, mode: Any) -> RunConfig:
    """Checkpoints that are scored by the sweep's own metric are ranked as its trials are, unless told otherwise."""
    saving = run.checkpoint_config
    if not (saving and metric and saving.checkpoint_score_attribute == metric) or saving.checkpoint_score_order:
        return run
    return dataclasses.replace(run, checkpoint_config=dataclasses.replace(saving, checkpoint_score_order=mode))


def _pack_trainable(
    bound: Bound, run: RunConfig, objects: SpaceObjects, start_from: str | None, *, reuse: bool
) -> PackedJob:
    inner, saving = bound.trainable, run.checkpoint_config or CheckpointConfig()
    fields = {**run._fields(), "start_from": start_from}
    asks_to_save = saving.checkpoint_frequency or saving.checkpoint_at_end
    if asks_to_save and not is_class(inner):
        what = "checkpoint_frequency" if saving.checkpoint_frequency else "checkpoint_at_end"
        raise refuse(f"{what} for anything but a Trainable class", "pass a checkpoint to report() where one is wanted")
    if reuse and isinstance(inner, script.Script | DataParallelTrainer):
        console.say("reuse_actors is for functions and Trainable classes; these trials get new processes")
    if isinstance(inner, script.Script):
        # What the RunConfig leaves at its default must not override the Script's own options.
        defaults = {**RunConfig()._fields(), "start_from": None}
        options = submitting.merge_options(
            inner.options, {name: v for name, v in fields.items() if v != defaults.get(name)}
        )
        return submitting.pack_command(
            {**options, "command": submitting.words(inner.command)}, inner._folder, always_send=True
        )
    if isinstance(inner, DataParallelTrainer):
        if inner.run_config.callbacks:
            raise refuse("a trainer's own callbacks in a sweep", "give the Tuner's RunConfig a fleet.tune.Callback")
        fields["start_from"] = start_from or inner._start_from()
        loop = trial_runner.LoopRunner(objects, inner.train_loop_per_worker, inner.train_loop_config)
        return submitting.pack_function(fields, inner._pickled(loop, None))
    whole: Any = bound.whole()
    entry: object
    at_end = can_save(inner) and saving.checkpoint_at_end is not False
    if is_class(inner):
        for name in ["step", "save_checkpoint", "load_checkpoint"] if asks_to_save or can_save(inner) else ["step"]:
            if not defines(inner, name):
                raise SpecError(f"{inner.__name__} must define {name}()")
        entry = trial_runner.ClassRunner(objects, whole, saving.checkpoint_frequency, at_end)
    else:
        session.takes_config(whole)
        entry = trial_runner.FunctionRunner(objects, whole)
    if reuse:
        space = pickling.dumps_of_any_size(param_space=objects)
        parameters = pickling.dumps_of_any_size(with_parameters=Bound(None, bound.parameters))
        entry = trial_runner.ReusedRunner(space, inner, parameters, saving.checkpoint_frequency, at_end)
    # Parameters are how large objects are meant to travel: they are stored once, and each node fetches them once.
    dumps = pickling.dumps_of_any_size if bound.parameters else pickling.dumps
    blob = dumps(trainable=entry, config=None, backend=None, datasets=None) + log_setup.dumps()
    return submitting.pack_function(fields, blob, torch="torch" in sys.modules or b"torch" in blob)


def _samples(definition: Definition, *, own_space: bool) -> Iterator[dict[str, Any]]:
    """Yield sample configs, or none if the searcher may bring parameters of its own."""
    space, needs = definition.space, definition.resources
    if own_space and not spaces.dimensions(space):
        return
    generator = BasicVariantGenerator(random_state=0)
    generator.set_search_properties(None, None, space, num_samples=_SAMPLES_CHECKED)
    varies = needs.from_config or (needs.scaling and "scaling_config" in space)
    for _ in range(_SAMPLES_CHECKED if varies else 1):
        suggestion: Any = generator.suggest("")
        yield spaces.complete(space, suggestion)


def _check_for_script(command: list[str], config: dict[str, Any], encoded: dict[str, Any]) -> None:
    script.fill(command, encoded["params"])
    shown = flatten(encoded["params"])
    for name, value in flatten(config).items():
        if isinstance(shown.get(name), str) and shown[name] != value and not isinstance(value, os.PathLike):
            raise SpecError(f"a script gets its parameters as JSON, which cannot hold {name!r} ({shown[name]})")
