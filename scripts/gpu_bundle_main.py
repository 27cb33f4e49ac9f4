"""Run the GPU tests from the unpacked bundle, in which this is __main__.py.

Usage: python3 fleet-gpu-tests [--cpu-ranks] [PYTEST_OPTION...]
"""

import importlib.util
import os
import platform
import sys

HERE = os.path.dirname(os.path.abspath(__file__))


def main() -> None:
    if (sys.version_info[:2], platform.machine()) != ((3, 12), "x86_64"):
        sys.exit(f"this bundle needs Python 3.12 on x86_64, not {platform.python_version()} on {platform.machine()}")
    if missing := [name for name in ("torch", "numpy", "pyarrow", "pytest") if not importlib.util.find_spec(name)]:
        sys.exit(f"this bundle needs {', '.join(missing)}, which {sys.executable} lacks")
    inherited = os.environ.get("PYTHONPATH")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [HERE, os.path.join(HERE, "libraries"), inherited]))
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # The machine's plugins have not been tried with these tests.
    os.chdir(HERE)
    os.execv(sys.executable, [sys.executable, "-m", "pytest", "-p", "pytest_timeout", "-v", "tests/gpu", *sys.argv[1:]])


if __name__ == "__main__":
    main()
