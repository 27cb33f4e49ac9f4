"""The forms in which a job names its container image."""

import re
from dataclasses import dataclass

DIGEST = r"sha256:[0-9a-f]{64}"
ARCHIVES = ("oci-archive:", "docker-archive:")
DOCKER_HUB = "docker.io"

_HOST = r"(?:localhost|[a-zA-Z0-9-]+(?:\.[a-zA-Z0-9-]+)+|[a-zA-Z0-9-]+(?=:)|\[[0-9a-fA-F:]+\])(?::[0-9]{1,5})?"
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_NAME = re.compile(rf"(?:({_HOST})/)?({_PART}(?:/{_PART})*)(?::(\w[\w.-]{{0,127}}))?(?:@({DIGEST}))?", re.ASCII)
_LONGEST = 4096


@dataclass(frozen=True)
class RegistryImage:
    registry: str
    repository: str
    tag: str
    digest: str | None

    @property
    def origin(self) -> str:
        return f"{self.registry}/{self.repository}"


@dataclass(frozen=True)
class ImageFile:
    path: str
    origin: str
    """The reference as Apptainer takes it."""


def parse(text: str) -> RegistryImage | ImageFile:
    """Raises ValueError if the text is no reference."""
    if len(text) > _LONGEST or not text.isprintable():
        raise ValueError(f"should be at most {_LONGEST} printable characters")
    if (split := split_file(text)) is not None:
        path = split[1].partition(":")[0] if split[0] else split[1]  # An archive's name may be followed by a tag.
        if not path.startswith("/"):
            raise ValueError(f"{path} should be an absolute path on the nodes")
        return ImageFile(path, text)
    if (match := _NAME.fullmatch(text.removeprefix("docker://"))) is None:
        raise ValueError(
            "should be a registry's [docker://][HOST/]NAME[:TAG][@DIGEST], with the name in lower case and no login, "
            "or oci-archive:PATH, docker-archive:PATH or PATH.sif"
        )
    registry, repository = match[1] or DOCKER_HUB, match[2]
    if registry == DOCKER_HUB and "/" not in repository:
        repository = f"library/{repository}"
    return RegistryImage(registry, repository, match[3] or "latest", match[4])


def split_file(text: str) -> tuple[str, str] | None:
    """The prefix and the rest of a reference that names a file."""
    if prefix := next((each for each in ARCHIVES if text.startswith(each)), None):
        return prefix, text.removeprefix(prefix)
    return ("", text) if text.endswith(".sif") and "://" not in text else None


def pinned(text: str, digest: str | None) -> str:
    """A reference that goes on naming this digest. A file has no such form."""
    return text if digest is None or split_file(text) or "@" in text else f"{text}@{digest}"
