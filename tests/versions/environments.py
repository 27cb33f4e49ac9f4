"""Environments at the ends of the ranges in pyproject.toml, from which every version here is derived."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).parents[2]
FOLDER = ROOT / ".versions"

# What the GPU machines have.
GPU_PYTHON, GPU_TORCH = "3.12", "torch==2.11.*"

_TEST_TOOLS = ("hypothesis", "pandas", "playwright", "pytest", "pytest-timeout")
EXTRAS = ("examples", "flower", "images", "lightning", "optuna", "server", "tensorboard", "transformers", "ui")


def lowest():
    """conda-forge has this torch for CPUs alone, which saves a download of gigabytes."""
    version = _declared_pythons()[0]
    pins = _resolve("lowest", version, "--resolution", "lowest-direct")
    torch = re.search(r"^torch==(\S+)", pins.read_text(), re.MULTILINE)[1]
    python = _conda("lowest", f"python={version}", f"pytorch={torch}=cpu_generic*")
    without_torch = ("--excludes", _write("lowest-excludes.txt", "torch"))
    return _install(python, _resolve("lowest", version, "--resolution", "lowest-direct", *without_torch))


def newest():
    version = _declared_pythons()[-1]
    return _install(_conda("newest", f"python={version}"), _resolve("newest", version))


def middle():
    """The GPU machines' Python and torch, with the last releases of the frameworks' previous series."""
    limits = _write("middle-limits.txt", GPU_TORCH, "transformers<5", "lightning<2.6", "pytorch-lightning<2.6")
    return _install(_conda("middle", f"python={GPU_PYTHON}"), _resolve("middle", GPU_PYTHON, "-c", limits))


def bare():
    """What the GPU bundle may assume, and no more: not even pip."""
    base, folder = _conda("bare-python", f"python={GPU_PYTHON}"), FOLDER / "bare"
    _uv("venv", "--allow-existing", "--python", base, folder)
    _uv("pip", "install", "--exact", "--python", folder, GPU_TORCH, "numpy", "pyarrow", "pytest")
    return folder / "bin/python"


def variables(python):
    """For the processes of an environment that one of the functions above has built."""
    # uv installs no bytecode, and without it each import of torch takes several times as long.
    kept = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    # conda-forge's torch needs its own C++ library, and a wheel that is imported first would load the system's.
    library = python.parents[1] / "lib/libstdc++.so.6"
    return {**kept, "LD_PRELOAD": str(library)} if library.exists() else kept


def _declared_pythons():
    declared = SpecifierSet(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"])
    return list(declared.filter(f"3.{minor}" for minor in range(100)))


def _resolve(name, python_version, *options):
    pins = FOLDER / f"{name}.txt"
    pins.unlink(missing_ok=True)  # uv would keep the versions that it chose last time.
    target = ("--python-version", python_version, "--only-binary", ":all:")
    extras = [f"--extra={name}" for name in EXTRAS]
    _uv("pip", "compile", ROOT / "pyproject.toml", *extras, *target, *options, "-o", pins)
    return pins


def _conda(name, *packages):
    """The folder's interpreter. A folder that was made for the same packages is used again."""
    folder, wanted = FOLDER / name, " ".join(packages)
    stamp = folder / ".installed"
    if not (stamp.exists() and stamp.read_text() == wanted):
        subprocess.run([sys.executable, ROOT / "scripts/install_servers.py", folder, *packages], check=True)
        stamp.write_text(wanted)
    return folder / "bin/python"


def _install(python, pins):
    tools = (*_TEST_TOOLS, "-c", pins)
    _uv("pip", "install", "--python", python, "--no-deps", "-r", pins, "-e", ROOT)
    _uv("pip", "install", "--python", python, *tools)
    return python


def _write(name, *lines):
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / name).write_text("\n".join(lines) + "\n")
    return FOLDER / name


def _uv(*arguments):
    uv = shutil.which("uv")
    assert uv, "uv is not on PATH; `make test-versions` installs it into .venv"
    FOLDER.mkdir(exist_ok=True)
    subprocess.run([uv, "--quiet", *arguments], check=True, cwd=ROOT, stdout=subprocess.DEVNULL)
