"""An experiment file as an ordinary request for a job or a sweep."""

import contextlib
import dataclasses
import json
import os
import posixpath
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fleet.client import connection, views
from fleet.client.submission import job_environment
from fleet.client.submission.submitting import merge_options
from fleet.launch import info
from fleet.launch.documents import Document, typed
from fleet.launch.experiment import config as configs
from fleet.launch.experiment import entrypoints, hyperparameters, searchers
from fleet.launch.requests import FILE_KEYS, Request, request_for
from fleet.model import limits, metric_names, resources, run_inputs
from fleet.model.errors import FieldError, SpecError
from fleet.model.fields import dotted
from fleet.model.spec import DEFAULT
from fleet.system import compat_variables
from fleet.system.polling import wait_until

_USUAL_PRIORITY = 42
_JOIN_WAIT_S = 60.0
_LOOP_KEYS = (
    "checkpoint_policy",
    "min_checkpoint_period",
    "min_validation_period",
    "optimizations",
    "perform_initial_validation",
    "records_per_epoch",
    "scheduling_unit",
)
_OUR_LOOP = re.compile(rb"fleet\.launch|(pytorch|det_ds|deepspeed)\.Trainer|searcher\.operations")
_DECISIVE_KEYS = {"data", "hyperparameters", "searcher", "optimizations", "records_per_epoch", "reproducibility"}
"""A change to any of these makes a named run another run."""
_SAME_LINE = {
    "command": ("entrypoint",),
    "env": ("environment",),
    "image": ("environment", "image"),
    "mount": ("bind_mounts",),
    "workers": ("resources", "slots_per_trial"),
}
_HOOK = "startup-hook.sh"


class Experiment:
    """`fields` may hold a job's own keys too. They override the values that the experiment's keys imply."""

    def __init__(self, document: Document, fields: Mapping[str, Any], folder: Path) -> None:
        self._document, self._folder = document, folder
        self._own = {name: value for name, value in fields.items() if name in FILE_KEYS - {"command", "name"}}
        if isinstance(project := self._own.pop("project", None), str) and project:  # Determined allows any text.
            self._own["project"] = re.sub(r"[^\w.-]+", "-", project).strip("-.")[:100]
        self._unhonoured: configs.Warnings = []
        self._notes: configs.Warnings = []
        with document.locating_errors():
            theirs = {name: value for name, value in fields.items() if name not in self._own}
            self._config = configs.parse(theirs, FILE_KEYS - {"command"}, self._unhonoured)
        searcher = self._config.searcher
        unspecified = "smaller_is_better" not in searcher.model_fields_set
        self._assumes_higher = unspecified and metric_names.direction(searcher.metric or "") == "max"
        if self._assumes_higher:
            searcher = searcher.model_copy(update={"smaller_is_better": False})
            self._config = self._config.model_copy(update={"searcher": searcher})
        for name, keys in {**_SAME_LINE, "sweep": ("searcher",)}.items():
            if keys in document.lines:
                document.lines.setdefault((name,), document.lines[keys])

    def request(self, *, submitting: bool) -> Request:
        """Unless it is `submitting`, this contacts nothing, and shows random choices as null."""
        config, unhonoured, notes = self._config, list(self._unhonoured), self._notes
        seed = config.reproducibility.experiment_seed
        if submitting:
            self.request(submitting=False).resolved()  # Find errors before a local fleet is started.
            seed = int.from_bytes(os.urandom(4)) >> 1 if seed is None else seed
        notes.clear()
        with self._document.locating_errors():
            grid = config.searcher.name == "grid"
            space = hyperparameters.space(config.hyperparameters, ("hyperparameters",), grid=grid, notes=notes)
            sweep = searchers.section(config, space, seed, unhonoured)
            gang = self._gang(submitting)
            uses_gpus = bool(typed(self._own.get("gpus_per_worker", gang["gpus_per_worker"])))
            fields = {
                "command": self._command(templated=sweep is not None),
                "name": (config.name or config.description or "")[: limits.ID_LENGTH] or None,
                "max_failures": config.max_restarts,
                "env": self._variables(seed, gpus=uses_gpus),
                **gang,
                **self._container(unhonoured, gpus=uses_gpus, submitting=submitting),
                **self._checkpoints(unhonoured, submitting=submitting),
                **({"sweep": sweep} if sweep else {"params": _one_draw(space, seed)}),
            }
            if "start_from" not in self._own:
                fields["start_from"] = searchers.starting_point(config, self._folder, submitting=submitting)
        if self._assumes_higher:
            text = f"searcher.smaller_is_better is not given, so a higher {config.searcher.metric} counts as better"
            notes.append((("searcher", "metric"), text))
        if not config.profiling.enabled:
            notes.append((("profiling", "enabled"), "profiling.enabled is off, but every job has a profile"))
        if config.optimizations.mixed_precision in ("O2", "O3"):
            notes.append((("optimizations", "mixed_precision"), "optimizations.mixed_precision is taken as O1"))
        messages = [*((keys, f"{dotted(keys)} is not honoured: {why}") for keys, why in unhonoured), *notes]
        messages.sort(key=lambda item: self._document.lines.get(item[0], 0))
        warnings = tuple(self._document.where(keys) + text for keys, text in messages)
        request = request_for(self._document, merge_options(fields, self._own), self._folder, warnings)
        decisive = config.model_dump(mode="json", include=_DECISIVE_KEYS, exclude_none=True)
        return dataclasses.replace(request, settings=run_inputs.shown_leaves(decisive))

    def _command(self, *, templated: bool) -> list[str]:
        config = self._config
        command = entrypoints.command(config.entrypoint)
        words = " ".join(command).split()
        if config.resources.slots_per_trial > 1 and "-m" not in words and "workers" not in self._own:
            text = "entrypoint runs once for each slot; for one process with them all, set workers and gpus_per_worker"
            self._notes.append((("entrypoint",), text))
        given = [key for key in _LOOP_KEYS if key in config.model_fields_set]
        if config.searcher.max_length:
            given.append("searcher.max_length")
        if given and "--trial" not in words and not any(map(self._uses_our_loop, words)):
            text = (
                f"{', '.join(given)}: only a Trial follows these; a script reads them with fleet.launch.get_experiment"
            )
            self._notes.append((("entrypoint",), text))
        if templated:
            from fleet.tune import script

            return list(map(script.literal, command))
        return command

    def _uses_our_loop(self, word: str) -> bool:
        with contextlib.suppress(OSError, ValueError):
            return word.endswith(".py") and bool(_OUR_LOOP.search((self._folder / word).read_bytes()))
        return False

    def _gang(self, submitting: bool) -> dict[str, Any]:
        asked = self._config.resources
        labels = {"label": asked.agent_label} if asked.agent_label else {}
        pool = self._own.get("pool") or asked.resource_pool or DEFAULT
        unspecified = asked.slots_per_trial > 0 and "gpus_per_worker" not in self._own
        return {
            "workers": max(1, asked.slots_per_trial),
            "gpus_per_worker": int(unspecified and submitting and self._slots_are_gpus(pool, labels)),
            "pool": pool,
            "label_selector": labels,
            "placement": "STRICT_PACK" if asked.is_single_node else "PACK",
            "priority": _USUAL_PRIORITY - asked.priority,
        }

    def _slots_are_gpus(self, pool: str, labels: dict[str, str]) -> bool:
        """As in Determined, a slot is a GPU where the nodes have any, and otherwise a CPU."""
        backend = connection.current()
        backend.connect()
        if backend.info().local:
            wait_until(backend.nodes, _JOIN_WAIT_S)
        present = [node for node in map(views.node, backend.nodes()) if node["pool"] == pool]
        coming = backend.autoscaled_node(pool)
        nodes = [node for node in (*present, coming) if node and labels.items() <= node["labels"].items()]
        if not nodes:
            text = (
                "no node that it could use has joined, so a slot is taken to be a CPU; gpus_per_worker says otherwise"
            )
            self._notes.append((("resources",), text))
        return any(node["resources"].get(resources.GPU) for node in nodes)

    def _container(self, unhonoured: configs.Warnings, *, gpus: bool, submitting: bool) -> dict[str, Any]:
        config, by_device = self._config, self._config.environment.image
        for_gpus = by_device.get("cuda") or by_device.get("gpu")
        image = for_gpus if gpus else by_device.get("cpu") or (None if submitting else for_gpus)
        if any(by_device.values()) and not image and "image" not in self._own:
            unhonoured.append((("environment", "image"), f"it names none for {'cuda' if gpus else 'cpu'} slots"))
        if any(each.propagation.endswith("shared") for each in config.bind_mounts):
            self._notes.append((("bind_mounts",), "bind_mounts: what a job mounts itself never reaches the node"))
        fields = {
            "image": image,
            "mount": [f"{m.host_path}:{m.container_path}:{'ro' if m.read_only else 'rw'}" for m in config.bind_mounts],
            "startup_hook": _HOOK
            if Path(self._folder, str(self._own.get("working_dir", "")), _HOOK).is_file()
            else None,
        }
        return fields | job_environment.with_absolute_paths(fields, self._folder)

    def _on_host(self, path: str) -> str:
        """Where the nodes have a path that the container may get through a mount."""
        for mount in self._config.bind_mounts:
            if Path(path).is_relative_to(mount.container_path):
                return str(mount.host_path / Path(path).relative_to(mount.container_path))
        return path

    def _variables(self, seed: int | None, *, gpus: bool) -> dict[str, str]:
        keys, by_device = ("environment", "environment_variables"), self._config.environment.environment_variables
        variables = {}
        for line in [*by_device.get("gpu", []), *by_device.get("cuda", [])] if gpus else by_device.get("cpu", []):
            name, equals, variables[name] = line.partition("=")
            if not equals:
                raise FieldError([(keys, f"{dotted(keys)}: each should be NAME=VALUE (got {line[:60]!r})")])
            if "$" in line.replace("$FLEET_CHECKPOINT_DIR", ""):
                self._notes.append((keys, f"{dotted(keys)}: the $ in {name} is not expanded"))
        shown = self._config.model_dump(exclude={"environment"}, exclude_none=True)
        text = json.dumps({**shown, "reproducibility": {"experiment_seed": seed}})
        if len(text) > limits.CONFIG_BYTES:
            raise SpecError(
                f"an experiment is limited to {limits.size(limits.CONFIG_BYTES)}; put large values in a file"
            )
        faces = os.environ.get(compat_variables.FACES) or "determined"
        return {**variables, info.CONFIG_VARIABLE: text, compat_variables.FACES: faces}

    def _checkpoints(self, unhonoured: configs.Warnings, *, submitting: bool) -> dict[str, Any]:
        storage, searcher = self._config.checkpoint_storage, self._config.searcher
        # The best of an experiment are among the best of its trials.
        best = max(storage.save_trial_best, storage.save_experiment_best) if searcher.metric else 0
        if storage.save_trial_latest == 0:
            unhonoured.append((("checkpoint_storage", "save_trial_latest"), "a trial's latest checkpoint is kept"))
        latest = max(1, storage.save_trial_latest)
        fields: dict[str, Any] = {"keep_checkpoints": best or latest, "keep_latest_checkpoints": latest}
        if best:
            fields["checkpoint_score"] = searcher.metric
            fields["checkpoint_order"] = "min" if searcher.smaller_is_better else "max"
        if storage.type == "s3":
            path = f"s3://{storage.bucket}{posixpath.normpath('/' + (storage.prefix or '').strip('/'))}".rstrip("/")
        elif storage.type == "shared_fs":
            path = os.path.join(self._folder, storage.host_path or "", storage.storage_path or "")
        elif storage.type == "directory":
            path = os.path.join(self._folder, self._on_host(storage.container_path or ""))
        else:
            if storage.type:
                unhonoured.append((("checkpoint_storage", "type"), "checkpoints go to the fleet's own storage instead"))
            return fields
        if typed(self._own.get("resume")) and "storage_path" not in self._own:
            problem = "resume: each submission gets a new folder in checkpoint_storage; give the run's as storage_path"
            raise FieldError([(("resume",), problem)])
        # A job of the same name and path would resume the last one, and each experiment is a new one.
        run = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(3).hex()}" if submitting else ""
        return {**fields, "storage_path": posixpath.join(path, run)}


def _one_draw(space: dict[str, Any], seed: int | None) -> dict[str, Any]:
    if not any(isinstance(value, dict) for value in space.values()):
        return space
    from fleet.launch import sweep_components
    from fleet.tune.search.resolve import resolve

    return resolve(
        {name: sweep_components.space(value, ("hyperparameters", name)) for name, value in space.items()}, str(seed)
    )
