"""Install conda-forge's builds of some programs into a folder, with or without conda, and without root.

Usage: install_servers.py FOLDER PACKAGE...
"""

import asyncio
import os
import shutil
import subprocess
import sys


def main(folder: str, packages: list[str]) -> None:
    print(f"installing {', '.join(packages)} from conda-forge into {folder}", flush=True)
    shutil.rmtree(folder, ignore_errors=True)
    if conda := next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None):
        options = ["-y", "-q", "-p", folder, "--override-channels", "-c", "conda-forge"]
        subprocess.run([conda, "create", *options, *packages], check=True)
    else:
        asyncio.run(_without_conda(folder, packages))
        os._exit(0)  # The library's own threads can abort an orderly exit.


async def _without_conda(folder: str, packages: list[str]) -> None:
    import rattler

    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, folder, show_progress=False)


if __name__ == "__main__":
    main(os.path.abspath(sys.argv[1]), sys.argv[2:])
