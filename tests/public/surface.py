"""Everything that programs may rely on, one fact a line. `python -m tests.public.surface` pins what is new.

Every exported name is pinned. A class's member is pinned only if the manual names it.
"""

import ast
import dataclasses
import enum
import functools
import importlib
import inspect
import json
import re
from pathlib import Path

import typer.main

from fleet.cli import application
from fleet.launch.schema import job_schema

FOLDER = Path(__file__).parent
ROOT = FOLDER.parents[1]
MODULES = [
    "fleet", "fleet.cloudpickle", "fleet.data", "fleet.launch", "fleet.launch.layer", "fleet.launch.pytorch",
    "fleet.train", "fleet.train.collective", "fleet.train.torch", "fleet.tune", "fleet.tune.error",
    "fleet.tune.experiment", "fleet.tune.schedulers", "fleet.tune.search", "fleet.tune.search.optuna",
    "fleet.tune.stopper", "fleet.tune.integration.train", "fleet.tune.logger", "fleet.tune.logger.mlflow",
    "fleet.tune.logger.wandb", "fleet.tune.search.bayesopt", "fleet.tune.search.bohb", "fleet.tune.search.hyperopt",
]  # fmt: skip
FRAMEWORKS = [
    "fleet.train.huggingface.transformers", "fleet.train.lightning", "fleet.tune.integration.pytorch_lightning",
]  # fmt: skip
MADE_BY_FLEET = {
    "ControllerError", "DataIterator", "Dataset", "Job", "PyTorchTrialContext", "Result", "ResultGrid", "TrainContext",
    "Trial", "TuneContext", "WorkerGroupError",
}  # fmt: skip
"""Users are handed these and never call their constructors, which are therefore private."""


def of_the_package():
    return [*of_modules(MODULES), *_commands(), *_job_keys(job_schema()), *_variables()]


def of_modules(names):
    described = {}
    for module in map(importlib.import_module, names):
        for name in sorted(module.__all__):
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            if not _is_ours(thing):
                yield path
            elif described.setdefault(thing, path) != path:
                yield f"{path} is {described[thing]}"
            else:
                yield from _class(path, thing) if inspect.isclass(thing) else [path + _signature(thing)]


def check(pinned_in, now):
    pinned, now = set((FOLDER / pinned_in).read_text().splitlines()), set(now)
    gone, new = sorted(pinned - now), sorted(now - pinned)
    assert not gone, f"programs may rely on these, which have gone or changed: {gone}"
    assert not new, f"if these are to work for good, run `python -m tests.public.surface`: {new}"


def _is_ours(thing):
    return callable(thing) and getattr(thing, "__module__", "").startswith("fleet.")


def _class(path, kind):
    if issubclass(kind, enum.Enum):
        yield from (f"{path}.{member}" for member in kind.__members__)
        return
    is_constructed = _is_ours(kind.__init__) and kind.__name__ not in MADE_BY_FLEET
    yield path + (_signature(kind.__init__) if is_constructed else "")
    if issubclass(kind, BaseException):
        yield from (f"{path} derives from {base.__name__}" for base in kind.__mro__[1:-3])
    ours = [base for base in kind.__mro__ if _is_ours(base)]
    members = {name: value for base in reversed(ours) for name, value in vars(base).items()}
    members |= {field.name: None for field in (dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ())}
    members |= {name: None for base in ours for name in _assigned(base) if name not in members}
    for name, value in sorted(members.items()):
        function = getattr(value, "__func__", value)
        if not name.startswith("_") and name in _words_of_the_manual():
            yield f"{path}.{name}{_signature(function) if inspect.isfunction(function) else ''}"


@functools.cache
def _words_of_the_manual():
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    return {word for page in pages for word in re.findall(r"\w+", page.read_text())}


def _assigned(kind):
    module = ast.parse(inspect.getsource(inspect.getmodule(kind)))
    tree = ast.Module([node for node in module.body if getattr(node, "name", None) == kind.__name__], [])
    targets = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return {node.attr for node in targets if getattr(node.value, "id", None) == "self"}


def _signature(function):
    """Without annotations, which no running program depends on."""
    whole = inspect.signature(function)
    bare = [
        each.replace(annotation=each.empty) for name, each in whole.parameters.items() if name not in ("self", "cls")
    ]
    return re.sub(r" at 0x\w+", "", str(whole.replace(parameters=bare, return_annotation=whole.empty)))


def every_command():
    """By name. One in a group has a name such as `users add`."""
    top = typer.main.get_command(application()).commands
    groups = {name: command.commands for name, command in top.items() if hasattr(command, "commands")}
    return top | {f"{group} {name}": each for group, commands in groups.items() for name, each in commands.items()}


def _commands():
    for name, command in every_command().items():
        yield " ".join(["$ fleet", name, *(each.name for each in command.params if each.param_type_name == "argument")])
        for option in command.params:
            if option.param_type_name == "option" and not option.hidden:
                value = "" if option.is_flag else " VALUE..." if option.multiple else " VALUE"
                yield from (f"$ fleet {name} {flag}{value}" for flag in (*option.opts, *option.secondary_opts))


def _job_keys(schema, above=""):
    for key, facts in schema.get("properties", {}).items():
        yield f"job file: {above}{key}" + (f" = {json.dumps(facts['default'])}" if "default" in facts else "")
        for form in (facts, *facts.get("anyOf", ())):
            yield from _job_keys(form, f"{above}{key}.")


def _variables():
    """Those that the manual lists and the code reads."""
    listed = set(re.findall(r"FLEET_\w+", (ROOT / "docs/settings.md").read_text()))
    source = "".join(path.read_text() for top in ("fleet", "workers") for path in (ROOT / top).rglob("*.py"))
    return [f"${name}" for name in sorted(listed) if f'"{name}"' in source]


if __name__ == "__main__":
    (FOLDER / "package.txt").write_text("\n".join([*of_the_package(), ""]))
    (FOLDER / "frameworks.txt").write_text("\n".join([*of_modules(FRAMEWORKS), ""]))
