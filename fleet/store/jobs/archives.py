"""Zip files as working folders: those that `fleet pack` stores, and those that users make."""

import functools
import hashlib
import io
import posixpath
import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path

from fleet.model import layers, layout, limits
from fleet.model.errors import MissingObjectError, SpecError
from fleet.model.spec import JobSpec, check_size, parse_spec
from fleet.store.jobs import code
from fleet.store.objects.storage import Storage, open_storage
from fleet.system.requirements import Source, requirements

_MAC_METADATA = ("__MACOSX/", ".DS_Store")
_REQUIREMENTS_BYTES = 2 * limits.SPEC_BYTES
"""A file counts each time that it is included, so a few small ones cannot keep a coordinator busy."""


def store(storage: Storage, archive: bytes) -> str:
    """Store a packed folder for good, and return the value for `working_dir`."""
    key = layout.pack(hashlib.sha256(archive).hexdigest())
    if not storage.exists(key):
        storage.put(key, archive)
    return layout.join(storage.url, key)


def adopt(storage: Storage, spec: JobSpec, blobs: Mapping[str, bytes]) -> tuple[JobSpec, Mapping[str, bytes]]:
    """Make the zip at `spec.working_dir` the job's code. It is read now, so every attempt runs the same files."""
    url = spec.working_dir or ""
    if spec.code:
        raise SpecError("code names a folder that an earlier job sent, so leave out either code or working_dir")
    packed = re.fullmatch(re.escape(layout.join(storage.url, "packs")) + r"/([0-9a-f]{64})\.zip", url)
    if packed and storage.exists(key := layout.blob(packed[1])):
        return _with_code(spec, packed[1], lambda: storage.get(key)), blobs
    archive = _checked(_read(url), url, spec.command or [])
    digest = hashlib.sha256(archive).hexdigest()
    return _with_code(spec, digest, lambda: archive), {**blobs, layout.blob(digest): archive}


def _with_code(spec: JobSpec, digest: str, fetch: Callable[[], bytes]) -> JobSpec:
    spec = spec.model_copy(update={"code": digest, "working_dir": None})
    if spec.pip:
        lines = requirements(spec.pip, Path(), _Archived(fetch))
        spec = spec.model_copy(update={"pip": parse_spec({"command": "-", "pip": lines}).pip})
        check_size(spec)
    return spec


class _Archived(Source):
    """Requirements files in a zip. This runs in the coordinator, so no path may lead to the machine's own files."""

    def __init__(self, fetch: Callable[[], bytes]) -> None:
        self._fetch, self._bytes_left = fetch, _REQUIREMENTS_BYTES

    @functools.cached_property
    def _zip(self) -> zipfile.ZipFile:
        return zipfile.ZipFile(io.BytesIO(self._fetch()))

    @functools.cached_property
    def _entries(self) -> dict[str, zipfile.ZipInfo]:
        return {posixpath.normpath(entry.filename): entry for entry in self._zip.infolist() if not entry.is_dir()}

    def locate(self, folder: Path, name: str) -> Path:
        return folder / name

    def is_file(self, path: Path) -> bool:
        return posixpath.normpath(path) in self._entries

    def read(self, path: Path) -> bytes:
        if (entry := self._entries.get(posixpath.normpath(path))) is None:
            raise SpecError(
                f"pip: there is no {path} in the working_dir archive; give its path from the job's working folder"
            )
        self._bytes_left -= entry.file_size
        if self._bytes_left < 0:
            raise SpecError(f"pip: with {path}, the requirements files are over {limits.size(_REQUIREMENTS_BYTES)}")
        try:
            return self._zip.read(entry)
        except code.ZIP_ERRORS as error:
            raise SpecError(f"pip: {path} cannot be unpacked: {error}") from None


def _read(url: str) -> bytes:
    parent, _, name = url.rpartition("/")
    folder = open_storage(parent or "/")
    try:
        if (size := folder.stat(name).size) > limits.CODE_BYTES:
            raise SpecError(
                f"working_dir: {url} is {limits.size(size)}, over the limit of {limits.size(limits.CODE_BYTES)}"
            )
        return folder.get(name)
    except MissingObjectError:
        raise SpecError(f"working_dir: there is no file at {url}") from None


def _checked(archive: bytes, url: str, command: list[str]) -> bytes:
    """Check the zip. If it holds one folder, and the command's script is within that, the folder becomes its root."""
    try:
        with _open(archive) as opened:
            code.check(opened)
            names = {name for name in opened.namelist() if not name.startswith(_MAC_METADATA)}
            tops = {name.partition("/")[0] for name in names}
            if len(tops) == 1 and _is_root(f"{min(tops)}/", names, command):
                return _without_folder(opened, f"{min(tops)}/")
            return archive if all(map(str.isascii, names)) else _without_folder(opened, "")  # It marks names as UTF-8.
    except (ValueError, *code.ZIP_ERRORS) as error:
        raise SpecError(f"working_dir: {url} cannot be unpacked: {error}") from None


def _open(archive: bytes) -> zipfile.ZipFile:
    """The `zip` command writes names in UTF-8 without saying so. Windows writes them in the format's own encoding."""
    try:
        return zipfile.ZipFile(io.BytesIO(archive), metadata_encoding="utf-8")
    except UnicodeDecodeError:
        return zipfile.ZipFile(io.BytesIO(archive))


def _is_root(folder: str, names: set[str], command: list[str]) -> bool:
    words = command[position : position + 1] if (position := layers.script_position(command)) else command
    if (arguments := layers.python_arguments(command))[:1] == ["-m"] and arguments[1:] and not position:
        words = [arguments[1].replace(".", "/") + ending for ending in (".py", "/__main__.py")]
    paths = [word.removeprefix("./") for word in words if word]
    return names.isdisjoint(paths) and any(folder + path in names for path in paths)


def _without_folder(archive: zipfile.ZipFile, folder: str) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as moved:
        for entry in archive.infolist():
            if entry.filename.startswith(folder) and entry.filename != folder:
                renamed = zipfile.ZipInfo(entry.filename.removeprefix(folder))
                renamed.external_attr = entry.external_attr
                moved.writestr(renamed, archive.read(entry), zipfile.ZIP_DEFLATED, 1)
    return buffer.getvalue()
