"""Container images that are made of this machine's own files, and a real registry on loopback to serve them."""

import base64
import hashlib
import importlib.metadata
import io
import json
import os
import platform
import re
import subprocess
import sys
import sysconfig
import tarfile
import urllib.error
import urllib.request
from pathlib import Path

from packaging.requirements import Requirement

from tests.harness.processes import Process, free_port, program

PROGRAMS = Path(__file__).parents[2] / ".venv/containers/bin"
"""Where `make` puts Apptainer and micromamba."""

LOGIN = "trainer", "correct-horse-battery"
_HASHED_PASSWORD = "$2b$04$K8Y1FcjSRY3jFzsoKl9PgOr9wQkGszqUbcz/QLGZ/Axk95Q95rCMi"
_MANIFEST = "application/vnd.oci.image.manifest.v1+json"
_NOT_NEEDED = re.compile(r"/torch/(include/|test/|share/|bin/(?!torch_shm))|/python3\.\d+/(test|idlelib|config-)|\.a$")


class Image:
    """One layer, with a shell and no Python unless `python` is set. Then it has torch and numpy, but not Fleet."""

    def __init__(self, folder, *, files=None, variables=None, python=False):
        folder.mkdir(parents=True)
        self._folder = folder
        variables = {"PATH": "/opt/python/bin:/usr/bin:/bin", **(variables or {})}
        with tarfile.open(folder / "layer", "w", dereference=True) as layer:
            _add_shell(layer)
            if python:
                _add_python(layer)
                variables["LD_LIBRARY_PATH"] = "/opt/python/lib"
            for name, text in {"etc/passwd": "", "etc/group": "", **(files or {})}.items():
                _add_text(layer, name, text)
        layer = self._describe("layer", "application/vnd.oci.image.layer.v1.tar")
        config = {
            "architecture": {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()],
            "os": "linux",
            "config": {"Env": [f"{name}={value}" for name, value in variables.items()]},
            "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
        }
        (folder / "config").write_text(json.dumps(config))
        config = self._describe("config", "application/vnd.oci.image.config.v1+json")
        manifest = {"schemaVersion": 2, "mediaType": _MANIFEST, "config": config, "layers": [layer]}
        (folder / "manifest").write_text(json.dumps(manifest))
        self._manifest = self._describe("manifest", _MANIFEST)
        self.digest = self._manifest["digest"]
        self.blobs = {layer["digest"]: folder / "layer", config["digest"]: folder / "config"}
        self.manifest = folder / "manifest"

    def archive(self, path):
        """Write an OCI archive, and return the reference to it."""
        with tarfile.open(path, "w") as archive:
            _add_text(archive, "oci-layout", '{"imageLayoutVersion": "1.0.0"}')
            _add_text(archive, "index.json", json.dumps({"schemaVersion": 2, "manifests": [self._manifest]}))
            for name in ("blobs", "blobs/sha256"):
                archive.add(self._folder, name, recursive=False)
            for digest, file in {**self.blobs, self.digest: self.manifest}.items():
                archive.add(file, f"blobs/{digest.replace(':', '/')}")
        return f"oci-archive:{path}"

    def _describe(self, name, kind):
        with (self._folder / name).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
            return {"mediaType": kind, "digest": f"sha256:{digest}", "size": file.tell()}


class Registry(Process):
    """Debian's docker-registry. A `private` one lets in only `LOGIN`."""

    def __init__(self, folder, *, private=False):
        folder.mkdir(parents=True)
        self.address = f"127.0.0.1:{free_port()}"
        config = {"version": "0.1", "http": {"addr": self.address}}
        config["storage"] = {"filesystem": {"rootdirectory": str(folder / "data")}}
        if private:
            (folder / "users").write_text(f"{LOGIN[0]}:{_HASHED_PASSWORD}\n")
            config["auth"] = {"htpasswd": {"realm": "tests", "path": str(folder / "users")}}
        (folder / "config.yml").write_text(json.dumps(config))
        super().__init__([program("docker-registry"), "serve", folder / "config.yml"], folder / "log")

    def start(self):
        super().start()
        self.wait_until(self._answers, "the registry")
        return self

    def push(self, name, image):
        """`name` is REPOSITORY:TAG. Returns the image's reference."""
        repository, tag = name.split(":")
        base = f"http://{self.address}/v2/{repository}"
        for digest, path in image.blobs.items():
            place = self._ask("POST", f"{base}/blobs/uploads/")["Location"]
            with path.open("rb") as file:
                headers = {"Content-Length": str(path.stat().st_size), "Content-Type": "application/octet-stream"}
                self._ask("PUT", f"{place}&digest={digest}", file, headers)
        self._ask("PUT", f"{base}/manifests/{tag}", image.manifest.read_bytes(), {"Content-Type": _MANIFEST})
        return f"{self.address}/{name}"

    def downloads(self, image):
        """How often the image's layer has been fetched."""
        return len(re.findall(rf'"GET \S+/blobs/{next(iter(image.blobs))} HTTP/1.1" 200', self.output()))

    def _answers(self):
        try:
            return self._ask("GET", f"http://{self.address}/v2/")
        except urllib.error.URLError:
            return False

    def _ask(self, method, url, body=None, headers=None):
        headers = {"Authorization": f"Basic {base64.b64encode(':'.join(LOGIN).encode()).decode()}", **(headers or {})}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(urllib.request.Request(url, body, headers, method=method)) as answer:
            return answer.headers


def _add_text(archive, name, text):
    entry = tarfile.TarInfo(name)
    entry.size, entry.mode, entry.uid = len(text.encode()), 0o700, 1234  # Images have files of many users.
    archive.addfile(entry, io.BytesIO(text.encode()))


def _add_link(archive, name, target):
    entry = tarfile.TarInfo(name)
    entry.type, entry.linkname = tarfile.SYMTYPE, target
    archive.addfile(entry)


def _add_shell(layer):
    layer.add(busybox := program("busybox"), "bin/busybox")
    for name in set(subprocess.check_output([busybox, "--list"], text=True).split()) - {"busybox"}:
        _add_link(layer, f"bin/{name}", "/bin/busybox")


def _add_python(layer):
    library, binary = Path(sysconfig.get_path("stdlib")), os.path.realpath(sys.executable)
    inside = f"opt/python/lib/{library.name}"
    found = {"opt/python/bin/python3": Path(binary)}
    for path in (path for top in library.iterdir() if not top.name.endswith("-packages") for path in _files(top)):
        found[f"{inside}/{path.relative_to(library)}"] = path
    for name in (wanted := ["torch", "numpy", "pip"]):
        distribution = importlib.metadata.distribution(name)
        for top in {path.parts[0] for path in distribution.files} - {"..", "__pycache__"}:
            for path in _files(root := Path(distribution.locate_file(top))):
                found[f"{inside}/site-packages/{path.relative_to(root.parent)}"] = path
        needs = map(Requirement, distribution.requires or ())
        wanted += {each.name for each in needs if not each.marker or each.marker.evaluate({"extra": ""})} - {*wanted}
    compiled = [binary, *(path for path in found.values() if path.suffix == ".so")]
    needed = subprocess.run(["ldd", *compiled], capture_output=True, text=True).stdout
    for path in set(re.findall(r"(?m)(/\S+) \(0x", needed)):
        if "site-packages" not in path:
            found[path[1:] if "/ld-" in path else f"opt/python/lib/{Path(path).name}"] = Path(path)
    for name, path in found.items():
        layer.add(path, name)
    _add_link(layer, "usr/bin/python", "/opt/python/bin/python3")


def _files(top):
    return [path for path in (top, *top.rglob("*")) if path.is_file() and not _NOT_NEEDED.search(str(path))]
