"""Names of files that describe an environment. pip would install whatever package anyone has published under one."""

import re

from fleet.model.errors import SpecError

_ADVICE = {
    r"pyproject\.toml|[\w.-]+\.(txt|in)": "a message on the queue brings no files, so list its requirements",
    r"uv\.lock|pylock(\.\w+)?\.toml": "give the file that `uv export --no-emit-project` writes",
    r"(poetry|pdm)\.lock|Pipfile(\.lock)?": "export it as a requirements.txt, and give that",
    r"(environment|env|conda)[\w.-]*\.ya?ml": "make that conda environment on the nodes, and give its python",
    r"setup\.(py|cfg)": "list its requirements in a requirements.txt, and give that",
}


def check(line: str) -> None:
    for pattern, advice in _ADVICE.items():
        if re.fullmatch(rf"([^:\s]*/)?({pattern})(\[.*\])?", line.strip(), re.IGNORECASE):
            raise SpecError(f"pip: {line.strip()} names a file, which pip would take for a package; {advice}")
