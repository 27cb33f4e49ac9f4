"""The source and config files that a named run's command uses, so that a later submission can tell what was edited."""

import ast
import os
import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

from fleet.model import layers, limits, run_inputs
from fleet.model.run_inputs import RunInputs

_CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".jsonnet")
_CONFIG_WORD = re.compile(r"conf|cfg|param|setting|args|recipe", re.IGNORECASE)
_LARGEST_FILE = 4 * limits.MIB
_MOST_FILES = 2_000


def of_command(command: Sequence[str], folder: Path) -> RunInputs:
    position = layers.script_position(command)
    script = None if position is None else folder / command[position]
    sources = Sources([*([script.parent] if script else []), folder, folder / "src"], RunInputs())
    if script:
        sources.add_python(script, run_inputs.SCRIPT)
    words = [part for word in command for part in re.split(r"[=\s]+", word)]
    for previous, word in zip(["", *words], words, strict=False):
        if previous == "-m" or re.fullmatch(r"[\w.]+:[\w.]+", word):  # A module, or a `module:Class`.
            module = word.partition(":")[0]
            sources.add_modules([module, f"{module}.__main__"])
        elif _is_config(word, previous) and (data := _read(folder / word)) is not None:
            sources.inputs.config_files[word] = run_inputs.digest(data)
        elif word.endswith(".py"):
            sources.add_python(folder / word, word)
        elif word.endswith((".sh", ".json")) and (data := _read(folder / word)) is not None:
            sources.inputs.code[word] = run_inputs.digest(data)
            for name in re.findall(r"[\w./-]+\.py\b", data.decode(errors="replace")):
                sources.add_python(folder / name, name)
    return sources.inputs


class Sources:
    """Follows imports through the user's own folders, without running anything. Comments and layout do not count."""

    def __init__(self, roots: Sequence[Path], inputs: RunInputs) -> None:
        self.inputs, self._roots = inputs, roots
        self._seen: set[str] = set()

    def add_modules(self, names: Iterable[str]) -> None:
        for path, label in self._files_of(names, self._roots):
            self.add_python(path, label)

    def add_python(self, path: Path, label: str) -> None:
        waiting = [(path, label)]
        while waiting and len(self._seen) < _MOST_FILES:
            path, label = waiting.pop()
            if (data := _read(path)) is not None and os.path.realpath(path) not in self._seen:
                self._seen.add(os.path.realpath(path))
                waiting += self._parse(path, label, data)

    def add_mentioned(self, text: str) -> None:
        """A text in the source, which may name a config file that the program opens."""
        if _is_config(text, ""):
            for root in self._roots:
                if (data := _read(root / text)) is not None:
                    self.inputs.code.setdefault(text, run_inputs.digest(data))

    def _parse(self, path: Path, label: str, data: bytes) -> list[tuple[Path, str]]:
        """Returns the files that it imports."""
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(data)
            self.inputs.code[label] = run_inputs.digest(ast.unparse(tree).encode(errors="replace"))
        except (SyntaxError, ValueError, RecursionError):  # It may be for a newer Python than this one.
            self.inputs.code[label] = run_inputs.digest(data)
            return []
        imported = []
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                imported += self._files_of([alias.name for alias in node.names], self._roots)
            elif isinstance(node, ast.ImportFrom):
                roots = path.absolute().parents[node.level - 1 : node.level] if node.level else self._roots
                names = [".".join(filter(None, (node.module, alias.name))) for alias in node.names]
                imported += self._files_of(names, roots)
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                self.add_mentioned(node.value)
            elif isinstance(node, ast.keyword) and node.arg == "config_path" and isinstance(node.value, ast.Constant):
                self._add_hydra_folder(path.parent / str(node.value.value))
        return imported

    def _add_hydra_folder(self, folder: Path) -> None:
        for file in (*folder.glob("*.yaml"), *folder.glob("*/*.yaml")):
            if (data := _read(file)) is not None:
                self.inputs.code[self._label(file)] = run_inputs.digest(data)

    def _files_of(self, modules: Iterable[str], roots: Sequence[Path]) -> list[tuple[Path, str]]:
        """The files of these modules, and of the packages above them."""
        found = []
        for parts in (module.split(".") for module in modules):
            for stem in ("/".join(parts[: count + 1]) for count in range(len(parts))):
                candidates = (root / name for root in roots for name in (f"{stem}/__init__.py", f"{stem}.py"))
                if file := next(filter(os.path.isfile, candidates), None):
                    found.append((file, self._label(file)))
        return found

    def _label(self, file: Path) -> str:
        return next((str(file.relative_to(root)) for root in self._roots if file.is_relative_to(root)), file.name)


def _is_config(name: str, option: str) -> bool:
    """A JSON file is as likely to be the job's output, so its name or its option must say that it is a config."""
    if name.endswith(".json"):
        return bool(_CONFIG_WORD.search(f"{option} {name}"))
    return name.endswith(_CONFIG_SUFFIXES)


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes() if path.is_file() and path.stat().st_size <= _LARGEST_FILE else None
    except (OSError, ValueError):
        return None
