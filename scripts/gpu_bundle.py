"""Pack the GPU tests for an x86-64 machine that has only Python 3.12, torch, numpy, pyarrow and pytest.

Usage: gpu_bundle.py ARCHIVE [LIMIT_IN_MIB]
"""

import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
NAME = "fleet-gpu-tests"
LIMIT_MIB = 50

_ON_THE_MACHINE = ("torch", "numpy", "pyarrow", "pytest")
_FOLDERS = ("fleet", "workers", "tests/harness", "tests/gpu")
_FILES = ("pyproject.toml", "tests/__init__.py", "tests/conftest.py")
_X86_64 = 62
"""In an ELF header's e_machine."""


def main(archive: Path, limit_mib: float) -> None:
    archive.unlink(missing_ok=True)  # A failed build must not leave an older archive to be taken for its own.
    with tempfile.TemporaryDirectory() as scratch:
        folder, packed = Path(scratch, NAME), Path(scratch, archive.name)
        _add_source(folder)
        _add_redis(folder / ".tools")
        _add_libraries(folder / "libraries", Path(scratch))
        with tarfile.open(packed, "w:gz", compresslevel=6) as tar:
            tar.add(folder, NAME)
        size_mib = packed.stat().st_size / 2**20
        if size_mib >= limit_mib:
            sys.exit(f"the bundle comes to {size_mib:.1f} MiB, and must be under {limit_mib:g} MiB")
        archive.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(packed, archive)
    print(f"{archive} is {size_mib:.1f} MiB. On the GPU machine: tar xf {archive.name} && python3 {NAME}")


def _add_source(folder: Path) -> None:
    for name in _FOLDERS:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in _FILES:
        shutil.copy(ROOT / name, folder / name)
    shutil.copy(ROOT / "scripts/gpu_bundle_main.py", folder / "__main__.py")


def _add_redis(target: Path) -> None:
    """conda-forge's build, which looks for its libraries in ../lib and otherwise needs only an old glibc."""
    tools = (ROOT / ".tools").resolve()
    server = tools / "bin/redis-server"
    if int.from_bytes(server.read_bytes()[18:20], "little") != _X86_64:
        sys.exit(f"the bundle is for x86-64 and {server} is not; build the bundle on an x86-64 machine")
    linked = subprocess.run(["ldd", server], capture_output=True, text=True, check=True).stdout
    for part in ("bin", "lib"):
        (target / part).mkdir(parents=True)
    shutil.copy(server, target / "bin")
    for name, path in re.findall(r"(\S+) => (/.*) \(0x", linked):
        if Path(path).resolve().is_relative_to(tools):
            shutil.copy(path, target / "lib" / name)


def _add_libraries(target: Path, scratch: Path) -> None:
    """Fleet's dependencies at the versions that CI tests, already unpacked, so that the machine needs no pip."""
    excludes = scratch / "excludes.txt"
    excludes.write_text("\n".join(_ON_THE_MACHINE))
    wanted = ["-r", "pyproject.toml", "pytest-timeout", "-c", "requirements-dev.txt", "--excludes", str(excludes)]
    machine = ["--python-version", "3.12", "--python-platform", "x86_64-manylinux_2_28", "--only-binary", ":all:"]
    where = ["--python", sys.executable, "--target", str(target), "--link-mode", "copy"]
    subprocess.run(["uv", "pip", "install", "--quiet", *where, *machine, *wanted], check=True, cwd=ROOT)
    shutil.rmtree(target / "bin")  # These scripts name this machine's interpreter.


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]) if sys.argv[2:] else LIMIT_MIB)
