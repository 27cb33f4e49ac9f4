"""Running a Python program in an interpreter that has already started, and detecting when it needs a fresh one."""

import builtins
import importlib.machinery
import os
import re
import runpy
import sys
import types
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

JOB_PYTHON_VARIABLE = "FLEET_JOB_PYTHON"
"""Names the job's interpreter to a launch layer that has to run in another."""

# Variables that the interpreter, the loader, numpy, torch or its compilers read once, before a fork could set them.
# The three paths of Triton's that are left out are read when they are used, and torch.compile itself sets them.
_STARTUP_VARIABLE = (
    r"(?:PYTHON(?!UNBUFFERED)|LD_|DYLD_|MALLOC_|GLIBC_|LC_|LANG\b|(?:G?OMP|MKL|OPENBLAS|KMP)_|NPY_|NUMPY_|ATEN_"
    r"|ONEDNN_|DNNL_|GLOG_|PYTORCH_|TORCH(?!ELASTIC_|_NCCL_|_HOME)|KINETO_"
    r"|TRITON_(?!CACHE_DIR|PTXAS_PATH|LIBDEVICE_PATH)|(?:AOT)?INDUCTOR_|AOT_|CUTLASS_|CUTEDSL_|CXX\b)[A-Z0-9_]*"
)
# Variables that importing scikit-learn, Lightning or torch's compiler sets in a submitter. They do not affect a fork.
_LEFT_BY_IMPORTS = re.compile(
    r"KMP_DUPLICATE_LIB_OK=True|KMP_INIT_AT_FORK=FALSE|PYTORCH_NVML_BASED_CUDA_CHECK=1"
    r"|TORCHINDUCTOR_CACHE_DIR=.*/torchinductor_[^/]*"
)
_SET_IN_SOURCE = re.compile(
    rf"""(?:environ\[|putenv\(|environ\.setdefault\()\s*["']({_STARTUP_VARIABLE})["']""".encode()
)


def parse(arguments: list[str], folder: Path) -> dict[str, Any] | None:
    """Parse Python's arguments if they are `SCRIPT`, `-m MODULE` or `-c CODE`. Returns None for any other form."""
    first, *rest = arguments[arguments[:1] == ["-u"] :] or ["-"]
    if first in ("-m", "-c") and rest:
        kind = "module" if first == "-m" else "code"
        return {"kind": kind, "target": rest[0], "argv": [first, *rest[1:]], "path": [str(folder)]}
    script = folder / first
    if first.startswith("-") or script.suffix in (".pyc", ".pyz", ".zip") or script.is_dir():
        return None
    return {"kind": "script", "target": str(script), "argv": [first, *rest], "path": [str(script.resolve().parent)]}


def prepare_main(program: Mapping[str, Any]) -> None:
    """Set up `sys.path`, `sys.argv` and an empty `__main__`, as Python would for this program."""
    sys.path[:0] = program["path"]
    sys.argv = program["argv"]
    main_module = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    vars(main_module)["__builtins__"] = builtins


def run(program: Mapping[str, Any]) -> None:
    target, namespace = program["target"], vars(sys.modules["__main__"])
    if program["kind"] == "module":
        # What `python -m` itself calls. The public run_module restores __main__ before threads have ended.
        runpy._run_module_as_main(target)  # type: ignore[attr-defined]
    elif program["kind"] == "code":
        exec(compile(target, "<string>", "exec", dont_inherit=True), namespace)
    else:
        loader = importlib.machinery.SourceFileLoader("__main__", target)
        namespace.update(__file__=target, __cached__=None, __loader__=loader)
        exec(compile(loader.get_data(target), target, "exec", dont_inherit=True), namespace)


def changed_startup_variables(before: Mapping[str, str], after: Mapping[str, str]) -> list[str]:
    """The variables that Python or torch reads at start-up, and that differ between the two environments."""
    differing = [
        pair for pair in dict(before).items() ^ dict(after).items() if re.fullmatch(_STARTUP_VARIABLE, pair[0])
    ]
    return sorted({name for name, value in differing if not _LEFT_BY_IMPORTS.fullmatch(f"{name}={value}")})


def why_needs_fresh_start(program: Mapping[str, Any]) -> str | None:
    """The reason, if any, why the program must start before torch has been imported."""
    kind, target = program["kind"], program["target"]
    source = Path(target).read_bytes() if kind == "script" else os.fsencode(target) if kind == "code" else b""
    match = _SET_IN_SOURCE.search(source)
    return f"the script uses {match[1].decode()}, which is read when Python or torch starts" if match else None


def shadowed(folders: Iterable[str], origins: Mapping[str, str | None]) -> str | None:
    """A file or package in the folders that an imported module would hide. `origins` maps modules' names to files."""
    for folder in filter(os.path.isdir, folders):
        for entry in os.listdir(folder):
            origin = origins.get(entry.removesuffix(".py"))
            own = os.path.join(folder, entry if entry.endswith(".py") else f"{entry}/__init__.py")
            if origin and os.path.isfile(own) and os.path.realpath(own) != os.path.realpath(origin):
                return entry
    return None


def is_same(python: str, other: str) -> bool:
    """Whether two paths are the same interpreter. The same binary in another folder is another virtual environment."""
    return python == other or all(
        os.path.realpath(part(python)) == os.path.realpath(part(other)) for part in (os.path.dirname, str)
    )
