"""Finding a Redis server for the local fleet."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from fleet.model.errors import UnavailableError
from fleet.system import files

_MINIMUM = 7


def find() -> str:
    """From PATH, else from the cache, else installed into the cache from conda-forge."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "fleet"
    cached = cache / "redis" / "bin" / "redis-server"
    on_path = [path for path in map(shutil.which, ("redis-server", "valkey-server")) if path]
    for candidate in (*on_path, str(cached)):
        if _usable(candidate):
            return candidate
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if conda is None:
        raise UnavailableError(_how_to_install(f"{on_path[0]} is too old" if on_path else "none is on PATH"))
    cache.mkdir(parents=True, exist_ok=True)
    with files.locked(cache / "install.lock"):
        if not _usable(str(cached)):
            print(f"fleet: installing Redis from conda-forge into {cache / 'redis'}, once", file=sys.stderr)
            shutil.rmtree(cache / "redis", ignore_errors=True)
            command = [conda, "create", "-y", "-q", "-p", str(cache / "redis"), "--override-channels"]
            done = subprocess.run(
                [*command, "-c", "conda-forge", f"redis-server>={_MINIMUM}"],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
            )
            if not _usable(str(cached)):
                output = (done.stderr.strip() or done.stdout.strip()).rpartition("\n")[2].strip()
                raise UnavailableError(_how_to_install(f"{Path(conda).name} could not install one ({output})"))
    return str(cached)


def _usable(server: str) -> bool:
    try:
        output = subprocess.run([server, "--version"], capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return False
    version = re.search(r"v=(\d+)", output)
    return bool(version and int(version[1]) >= _MINIMUM)


def _how_to_install(problem: str) -> str:
    return (
        f"the local fleet needs a Redis server, version {_MINIMUM} or newer, and {problem}. Install it with one of:\n"
        "  sudo apt install redis-server\n"
        "  brew install redis\n"
        "  conda install -c conda-forge redis-server\n"
        "or set FLEET_REDIS_URL to use an existing fleet."
    )
