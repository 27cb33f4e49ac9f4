"""Names of files that describe an environment. pip would install whatever package anyone has published under one."""

import re

from fleet.model.errors import FieldError, SpecError

_LOCAL_REQUIREMENT = re.compile(
    r"\.|-[erc]\b|--(editable|requirement|constraint)|[\w.-]+(/|\.whl$|\.tar\.gz$)|(-f|--find-links)[\s=]+[\w.][^:]*$"
)
_ADVICE = {
    r"pyproject\.toml|[\w.-]+\.(txt|in)": (
        "a message on the queue brings no files unless its working_dir is a zip, so give one, or list the requirements"
    ),
    r"uv\.lock": "use --uv instead",
    r"pylock(\.\w+)?\.toml": "give the file that `uv export --no-emit-project` writes",
    r"(poetry|pdm)\.lock|Pipfile(\.lock)?": "export it as a requirements.txt, and give that",
    r"(environment|env|conda)[\w.-]*\.ya?ml": "give it to --conda instead",
    r"setup\.(py|cfg)": "list its requirements in a requirements.txt, and give that",
}


def check(line: str) -> None:
    for pattern, advice in _ADVICE.items():
        if re.fullmatch(rf"([^:\s]*/)?({pattern})(\[.*\])?", line.strip(), re.IGNORECASE):
            raise SpecError(f"pip: {line.strip()} names a file, which pip would take for a package; {advice}")


def require_portable(lines: list[str]) -> None:
    """Refuse any line that would not mean the same on every node."""
    for line in lines:
        if _LOCAL_REQUIREMENT.match(line.strip()) or "\n" in line:
            problem = f"pip: {line!r} depends on a local file; name packages, URLs or absolute paths"
            raise FieldError([(("pip",), problem)])
        check(line)
