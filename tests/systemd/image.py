"""Builds the guest's disk: Debian with its own kernel and systemd, and Fleet in /opt/fleet. It is kept in .guest."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
CACHE = ROOT / ".guest"

_RELEASE, _PYTHON = "bookworm", "3.11"
APPTAINER = "/srv/apptainer"
_PACKAGES = (
    *("linux-image-cloud-amd64", "systemd-sysv", "udev", "dbus", "qemu-guest-agent"),
    *("python3-venv", "redis-server", "openssl", "curl", "procps", "busybox-static", "tzdata"),
)


def documented(page, start):
    """The lines of the manual's block of commands that has a line with this start."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    (block,) = [block for block in blocks if re.search(f"^{re.escape(start)}", block, re.MULTILINE)]
    return block.splitlines()


def built():
    """The folder that holds `disk`, `kernel` and `initrd`. They are built again when what went into them changes."""
    assert (platform.machine(), os.getuid()) == ("x86_64", 0), "building the guest takes root on an x86-64 machine"
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = project["project"]["optional-dependencies"]
    needed = [*project["project"]["dependencies"], *extras["server"], *extras["flower"]]
    needed += project["build-system"]["requires"]
    needed += ["async-timeout"]  # redis needs it on Debian's Python, and pip chooses for the one that it runs on.
    install = documented("deployment.md", "python3 -m venv /opt/fleet")[0]
    recipe = (_RELEASE, _PACKAGES, APPTAINER, needed, install, (ROOT / "requirements-dev.txt").read_text())
    folder = CACHE / hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]
    if not folder.exists():
        shutil.rmtree(CACHE, ignore_errors=True)
        _build(CACHE / "building", needed, install)
        (CACHE / "building").rename(folder)
    return folder


def _build(folder, needed, install):
    tree = folder / "tree"
    folder.mkdir(parents=True)
    # In a mount namespace, so that even a build that is killed leaves nothing mounted in the tree.
    debian = ["mmdebstrap", "--variant=apt", f"--include={','.join(_PACKAGES)}", _RELEASE, tree]
    subprocess.run(["unshare", "--mount", *debian], check=True)
    (tree / "etc/hostname").write_text("guest\n")
    (tree / "etc/hosts").write_text("127.0.0.1 localhost guest redis.internal\n")
    (tree / "etc/resolv.conf").write_text("")

    # Emulation would make pip take many minutes, so this one step of the manual runs here, without a network.
    download = [sys.executable, "-m", "pip", "download", "-q", "--only-binary=:all:", f"--python-version={_PYTHON}"]
    subprocess.run([*download, "-c", ROOT / "requirements-dev.txt", "-d", tree / "wheels", *needed], check=True)
    for name in ("fleet", "workers"):
        shutil.copytree(ROOT / name, tree / "source" / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tree / "source")
    offline = {"PATH": "/usr/sbin:/usr/bin", "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/wheels", "PIP_QUIET": "1"}
    subprocess.run(["chroot", tree, "sh", "-ec", f"cd /source; {install}"], env=offline, check=True)
    for name in ("wheels", "source"):
        shutil.rmtree(tree / name)

    # Conda writes a program's folder into its files, so the folder must have the path that it will have in the guest.
    mounted = ["unshare", "--mount", "sh", "-ec", 'mount --bind "$0/srv" /srv; exec "$@"', tree]
    subprocess.run([*mounted, sys.executable, ROOT / "scripts/install_servers.py", APPTAINER, "apptainer"], check=True)
    shutil.copy(ROOT / ".tools/bin/weed", tree / "usr/local/bin")

    shutil.copy(next(tree.glob("boot/vmlinuz-*")), folder / "kernel")
    shutil.copy(next(tree.glob("boot/initrd.img-*")), folder / "initrd")
    subprocess.run(["mkfs.ext4", "-q", "-E", "lazy_itable_init=0", "-d", tree, folder / "disk", "16G"], check=True)
    shutil.rmtree(tree)
