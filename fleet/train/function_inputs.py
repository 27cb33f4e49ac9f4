"""A trainer's config, code and data as short texts, so that a later submission of its run can tell what has changed.

A pickle would not do, since its bytes differ from one process to the next.
"""

import argparse
import dataclasses
import dis
import enum
import functools
import inspect
import os
import re
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fleet.client.checkpoint import Checkpoint
from fleet.client.submission import submitting
from fleet.client.submission.source_inputs import Sources
from fleet.model import credentials, run_inputs
from fleet.model.run_inputs import RunInputs
from fleet.system import code_objects

_PLAIN = (str, bytes, int, float, complex, range, types.NoneType, enum.Enum)
_MAX_VALUES = 20_000
_MAX_DEPTH = 16
_MAX_LIST_ITEMS = 200
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def of_trainer(
    function: Callable[..., Any], config: Mapping[str, Any] | None, datasets: Mapping[str, Any]
) -> RunInputs:
    collector = _InputCollector()
    collector.inputs.config = {}
    collector.add("train_loop_config", {} if config is None else config, collector.inputs.config)
    collector.add("the training function", function, collector.inputs.code)
    for name, dataset in datasets.items():
        plan = dataset._counted()
        collector.inputs.code[f"dataset {name!r}"] = run_inputs.digest(plan.fingerprint.encode())
        transforms = [(step.function.fn, step.function.args, step.function.kwargs) for step in plan.transforms]
        collector.inputs.code[f"the number of transforms of dataset {name!r}"] = str(len(transforms))
        collector.add(f"the transforms of dataset {name!r}", transforms, collector.inputs.code)
    return collector.inputs


class _InputCollector:
    """Plain values are added to `into`. Values that may differ by chance, such as initial weights, count as code."""

    def __init__(self) -> None:
        self.inputs = RunInputs()
        self._sources = Sources(submitting.search_path(), self.inputs)
        self._seen: set[int] = set()
        self._steps = 0

    def add(self, name: str, value: Any, into: dict[str, str], depth: int = 0) -> None:
        self._steps += 1
        if value is os.environ or depth > _MAX_DEPTH or (self._steps > _MAX_VALUES and depth > 1):
            return
        try:
            self._add(name, value, into, depth)
        except Exception:  # A user's object may raise anything when it is read.
            into[name] = type(value).__name__

    def _add(self, name: str, value: Any, into: dict[str, str], depth: int) -> None:
        if (plain := _as_plain(value)) is not NotImplemented:
            if isinstance(plain, str):
                if credentials.is_credential(name.rpartition(".")[2].upper(), plain):
                    return
                self._sources.add_mentioned(plain)
                plain = credentials.without_passwords(plain)
            into[name] = run_inputs.shown(plain)
        elif (members := _members(value)) is not None:
            for key, member in members.items():
                self.add(f"{name}.{key}", member, into, depth + 1)
        elif isinstance(value, types.ModuleType):
            if _is_own(value.__name__) and value.__name__ != "__main__":
                self._sources.add_modules([value.__name__])
        elif (data := _array_bytes(value)) is not None:
            self.inputs.code[name] = run_inputs.digest(data)
        elif inspect.isroutine(value) or inspect.isclass(value):
            into[name] = str(getattr(value, "__name__", type(value)))
            self._add_code(value, depth + 1)
        elif (torch := sys.modules.get("torch")) and isinstance(value, torch.nn.Module):
            self._add_model(name, value, into, depth)
        else:
            self._add_object(name, value, into, depth)

    def _add_model(self, name: str, model: Any, into: dict[str, str], depth: int) -> None:
        """A model's layers count as config. Its tensors do not, since an unseeded model gets new ones each run."""
        code = self.inputs.code
        into[name] = run_inputs.digest(_ADDRESS.sub("", repr(model)).encode())
        if id(model) in self._seen:
            return
        self._seen.add(id(model))
        tensors = (*model.parameters(), *model.buffers())
        digests = [run_inputs.digest(_array_bytes(tensor) or b"") for tensor in tensors]
        code[f"the state of {name}"] = run_inputs.digest(repr(digests).encode())
        plain = []
        for path, layer in model.named_modules(prefix=name):
            self._add_code(type(layer), depth + 1)
            for key, member in vars(layer).items():
                if (setting := _as_plain(member)) is not NotImplemented:
                    plain.append((path, key, setting))
                elif not key.startswith("_"):
                    self.add(f"{path}.{key}", member, code, depth + 1)
        code[f"an attribute of {name}"] = run_inputs.digest(repr(plain).encode())

    def _add_object(self, name: str, value: Any, into: dict[str, str], depth: int) -> None:
        attributes = getattr(value, "__dict__", None)
        text = type(value).__name__ if attributes is not None else repr(value)
        into[name] = type(value).__name__ if " at 0x" in text else text[:200]
        if id(value) not in self._seen:
            self._seen.add(id(value))
            own = _is_own(type(value).__module__)
            # A logger, a thread or a handle of Fleet's leads only to the state of this process.
            holds_inputs = type(value).__module__.partition(".")[0] not in (*sys.stdlib_module_names, "fleet")
            self._add_code(type(value), depth + 1)
            for key, member in (attributes or {}).items():
                is_public = not str(key).startswith("_")
                is_setting = is_public and _as_plain(member) is not NotImplemented
                if own or is_setting or (is_public and holds_inputs):
                    self.add(f"{name}.{key}", member, into if own and is_setting else self.inputs.code, depth + 1)

    def _add_code(self, value: Any, depth: int) -> None:
        if inspect.ismethod(value):
            self.add(f"the owner of {value.__name__}", value.__self__, self.inputs.code, depth)
            value = value.__func__
        value = inspect.unwrap(value) if inspect.isfunction(value) and not _is_own(value.__module__) else value
        if id(value) in self._seen or not _is_own(getattr(value, "__module__", None)):
            return
        self._seen.add(id(value))
        code = self.inputs.code
        if inspect.isclass(value):
            for base in value.__bases__:
                self._add_code(base, depth + 1)
            for key, member in vars(value).items():
                if inspect.isfunction(method := getattr(member, "__func__", member)):
                    self._add_code(method, depth + 1)
                elif not key.startswith("_"):
                    self.add(f"{value.__name__}.{key}", member, code, depth + 1)
        elif inspect.isfunction(value):
            label = f"the code of {value.__qualname__.replace('<locals>.', '')}"
            # Several functions may have one name, as lambdas do.
            code[label] = run_inputs.digest(repr((code.get(label), _instructions(value.__code__))).encode())
            self.add(f"the defaults of {value.__name__}", [value.__defaults__, value.__kwdefaults__], code, depth)
            for key, member in self._captured(value):
                self.add(key if key not in code else f"{key} in {value.__name__}", member, code, depth)

    def _captured(self, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        """Yield the closure variables and globals that it reads, and record the modules and files that it names."""
        yield from code_objects.closure_of(function)
        names = set()
        for instruction in _operations(function.__code__):
            if instruction.opname == "IMPORT_NAME":
                self._sources.add_modules([instruction.argval])
            elif instruction.opname == "LOAD_CONST" and isinstance(instruction.argval, str):
                self._sources.add_mentioned(instruction.argval)
            elif instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                names.add(instruction.argval)
        for name in sorted(names & function.__globals__.keys()):
            yield name, function.__globals__[name]


def _as_plain(value: Any) -> Any:
    """A value whose `repr` is the same in every process, or else NotImplemented."""
    if isinstance(value, Checkpoint | os.PathLike):
        return value.path if isinstance(value, Checkpoint) else os.fspath(value)
    if type(value).__module__ == "numpy" and getattr(value, "shape", None) == () and hasattr(value, "item"):
        value = value.item()
    if isinstance(value, list | tuple | set | frozenset) and all(isinstance(each, _PLAIN) for each in value):
        return sorted(value, key=repr) if isinstance(value, set | frozenset) else list(value)
    return value if isinstance(value, _PLAIN) else NotImplemented


def _members(value: Any) -> Mapping[Any, Any] | None:
    """The contents of a container, or of one of the usual kinds of config object."""
    if isinstance(value, Mapping):
        return {key: _item(value, key) for key in value if isinstance(key, _PLAIN)}
    if isinstance(value, list | tuple) or type(value).__name__ == "ListConfig":
        return {"length": len(value), **dict(zip(range(_MAX_LIST_ITEMS), value, strict=False))}
    if isinstance(value, functools.partial):
        return {"function": value.func, "args": value.args, **value.keywords}
    if isinstance(value, argparse.Namespace | types.SimpleNamespace) or hasattr(type(value), "__pydantic_fields__"):
        return dict(vars(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    return None


def _item(mapping: Mapping[Any, Any], key: object) -> Any:
    """One value that cannot be read must not hide the others."""
    try:
        return mapping[key]
    except Exception:
        return None


def _array_bytes(value: Any) -> bytes | None:
    """The contents of a tensor, an array or a table."""
    torch, numpy, pandas, arrow = map(sys.modules.get, ("torch", "numpy", "pandas", "pyarrow"))
    if torch and isinstance(value, torch.Tensor):
        if torch.nn.parameter.is_lazy(value):
            return b""
        if value.layout != torch.strided or value.is_meta or value.is_quantized:
            return repr(value.shape).encode()
        data = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        return repr((value.shape, value.dtype)).encode() + bytes(data.tobytes())
    if pandas and isinstance(value, pandas.DataFrame | pandas.Series):
        table = pandas.DataFrame(value)
        columns = (table.columns, table.index, *(column for _, column in table.items()))
        return b"".join(_array_bytes(column.to_numpy()) or b"" for column in columns)
    if arrow and isinstance(value, arrow.Table | arrow.RecordBatch):
        batches = value.to_batches() if isinstance(value, arrow.Table) else [value]
        return b"".join([repr(value.schema.names).encode(), *(batch.serialize() for batch in batches)])
    if numpy and isinstance(value, numpy.ndarray):
        if value.dtype.hasobject:
            return _ADDRESS.sub("", repr(value.tolist())).encode()
        return repr((value.shape, value.dtype)).encode() + bytes(value.tobytes())
    return None


def _instructions(code: types.CodeType) -> list[object]:
    """The bytecode without line numbers, so that adding a comment does not count as a change."""
    operations = (each for each in _operations(code) if each.opname != "NOP")
    return [(each.opname, _operand(each)) for each in operations]


def _operand(instruction: dis.Instruction) -> object:
    value = instruction.argval
    if isinstance(value, types.CodeType) or instruction.opcode in (*dis.hasjrel, *dis.hasjabs):
        return None
    return sorted(map(repr, value)) if isinstance(value, frozenset) else value


def _operations(code: types.CodeType) -> Iterator[dis.Instruction]:
    return (each for inner in code_objects.nested(code) for each in dis.get_instructions(inner))


def _is_own(module_name: str | None) -> bool:
    """Whether the module is the user's, and neither Fleet's nor an installed package's."""
    if module_name == "__main__":
        return True
    file = getattr(sys.modules.get(module_name or ""), "__file__", None)
    return bool(file) and str(module_name).partition(".")[0] != "fleet" and not submitting.is_installed(Path(str(file)))
