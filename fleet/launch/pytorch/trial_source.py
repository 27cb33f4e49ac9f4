"""What a checkpoint holds so that its Trial can be built again anywhere: its source, class and arguments."""

import contextlib
import importlib
import inspect
import io
import json
import operator
import sys
import zipfile
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from pathlib import Path, PurePosixPath
from typing import Any

from fleet.launch.pytorch.context import PyTorchTrialContext
from fleet.launch.pytorch.trial import PyTorchTrial
from fleet.launch.shadowing import modules_from
from fleet.model.errors import ExperimentError, FormatError
from fleet.store import documents

INDEX, CODE = "fleet_trial.json", "code.zip"
_NOT_THE_JOBS = {"fleet", "determined", "ray", "__main__", "__mp_main__", *sys.stdlib_module_names}

importing = False
"""A checkpoint's code is being imported, which must not set off its training."""


def files(trial: PyTorchTrial, context: PyTorchTrialContext) -> dict[str, bytes]:
    """The files to add to each checkpoint. Call this as training starts, since the source may be edited later."""
    kind = type(trial)
    home = _source_of(sys.modules.get(kind.__module__))
    module = home.stem if home and kind.__module__ == "__main__" else kind.__module__
    index = {
        "version": documents.VERSION,
        "class": f"{module}:{kind.__qualname__}" if home and "<" not in kind.__qualname__ else None,
        "arguments": _arguments(trial),
        "models": len(context.models),
        "experiment": context._info._asdict(),
    }
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as bundle:
        sources = dict(_own_sources([Path.cwd(), *([home.parent] if home else [])]))
        if home and kind.__module__ == "__main__":
            sources[home.name] = home
        # A package with no __init__.py is found in an archive only by its folder's entry.
        for folder in sorted({str(parent) for name in sources for parent in PurePosixPath(name).parents} - {"."}):
            bundle.mkdir(folder)
        for name, path in sources.items():
            bundle.writestr(name, _read_source(path))
    return {INDEX: json.dumps(index, indent=1, default=repr).encode(), CODE: archive.getvalue()}


def read(folder: Path, shown: str) -> dict[str, Any]:
    if not (folder / INDEX).is_file():
        raise FormatError(f"the checkpoint at {shown} was not made by a Trial: it has no {INDEX}")
    return documents.parse((folder / INDEX).read_bytes(), f"the checkpoint at {shown}")


@contextlib.contextmanager
def imported_from(folder: Path) -> Iterator[None]:
    """For a while, the checkpoint's modules take the place of any of the same names."""
    global importing
    with zipfile.ZipFile(folder / CODE) as bundle:
        tops = {name.partition("/")[0].removesuffix(".py") for name in bundle.namelist()}
    importing = True
    try:
        with modules_from(folder / CODE, tops):
            yield
    finally:
        importing = False


def find_class(name: str) -> type[PyTorchTrial]:
    """The class that `module:Class` names. With no module, the class is in the working folder's __init__.py."""
    module, _, path = name.rpartition(":")
    try:
        kind = operator.attrgetter(path)(importlib.import_module(module or "__init__"))
    except ModuleNotFoundError as error:
        if error.name == "determined":
            error.add_note("To have `import determined` give Fleet, start this with `python -m fleet.compat SCRIPT`.")
        if error.name != module:
            raise
        raise ExperimentError(f"cannot find the Trial {name}: {error}") from None
    except AttributeError as error:
        if error.name not in path.split("."):
            raise
        raise ExperimentError(f"cannot find the Trial {name}: {error}") from None
    if not (isinstance(kind, type) and issubclass(kind, PyTorchTrial)):
        raise ExperimentError(f"{name} is not a subclass of fleet.launch.pytorch.PyTorchTrial")
    return kind


def _arguments(trial: PyTorchTrial) -> dict[str, Any] | None:
    """The Trial's constructor arguments other than the context, by name. None if JSON cannot hold them."""
    args, kwargs = trial._built_with
    signature = inspect.signature(type(trial).__init__)
    given = dict(list(signature.bind(trial, *args, **kwargs).arguments.items())[1:])
    for name in list(given):
        if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
            given |= given.pop(name)
    given = {name: value for name, value in given.items() if not isinstance(value, PyTorchTrialContext)}
    with contextlib.suppress(TypeError, ValueError):
        return dict(json.loads(json.dumps(given)))
    return None


def _source_of(module: object) -> Path | None:
    name = vars(module).get("__file__") if inspect.ismodule(module) else None
    if isinstance(name, str) and name.endswith(".py"):
        with contextlib.suppress(OSError):
            _read_source(Path(name))
            return Path(name).absolute()
    return None


def _read_source(path: Path) -> bytes:
    """Read a file as an import would. On the local fleet, that gives the file as it was submitted."""
    return SourceFileLoader(path.stem, str(path)).get_data(str(path))


def _own_sources(roots: list[Path]) -> Iterator[tuple[str, Path]]:
    prefixes = tuple(str(root) for root in roots)
    for name, module in list(sys.modules.items()):
        origin = vars(module).get("__file__") if inspect.ismodule(module) else None
        if not (isinstance(origin, str) and origin.startswith(prefixes)) or "-packages/" in origin:
            continue
        top = name.partition(".")[0]
        if top not in _NOT_THE_JOBS and (path := _source_of(module)):
            yield name.replace(".", "/") + ("/__init__.py" if hasattr(module, "__path__") else ".py"), path
