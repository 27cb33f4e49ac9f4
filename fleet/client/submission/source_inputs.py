"""The source, config files and variables that a named run uses, so that a later submission can tell what changed."""

import ast
import os
import re
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

from fleet.client.submission import config_text
from fleet.model import layers, limits, run_inputs
from fleet.model.run_inputs import RunInputs

_CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".gin", ".jsonnet")
_CONFIG_WORD = re.compile(r"conf|cfg|param|setting|args|recipe", re.IGNORECASE)
_PYTHON_CONFIG = re.compile(r"(?<![a-z])(conf(ig(uration)?)?|cfg)s?(?![a-z])", re.IGNORECASE)
_INCLUDE_KEY = re.compile(r"base|include|extend|inherit|parent|import|default|conf|cfg|flagfile", re.IGNORECASE)
_SEPARATORS = re.compile(r"""[\s=;,'"()\[\]\\]+|<\w+Event>|:\s""")
_VARIABLE = re.compile(r"(?:\$\{?|env:|!ENV\s+)(\w+)")
_HYPERPARAMETER = re.compile(r"(^|_)(LR|LEARNING_RATE|EPOCHS|STEPS|BATCH(_SIZE)?|SEED|WEIGHT_DECAY|DROPOUT|MOMENTUM)$")
"""Such a variable counts even if the code does not name it, since settings libraries make names out of fields."""
_LARGEST_FILE = 4 * limits.MIB
_MOST_FILES = 2_000


def of_command(command: Sequence[str], folder: Path) -> RunInputs:
    position = layers.script_position(command)
    script = None if position is None else folder / command[position]
    sources = Sources([*([script.parent] if script else []), folder, folder / "src"], RunInputs())
    if script:
        sources.add_python(script, run_inputs.SCRIPT)
    sources.add_command(" ".join(command), folder, also=command)
    return sources.inputs


class Sources:
    """Follows imports through the user's own folders, without running anything. Comments and layout do not count."""

    def __init__(self, roots: Sequence[Path], inputs: RunInputs) -> None:
        self.inputs, self._roots = inputs, roots
        self._seen: set[str] = set()
        self._texts: set[tuple[str, bool]] = set()
        self._variables: dict[str, str] = {}
        inputs.shell_variables = self._variables
        for name in filter(_HYPERPARAMETER.search, os.environ):
            self._add_variable(name)

    def add_command(self, text: str, folder: Path, also: Sequence[str] = ()) -> None:
        """A command line, or a shell script or a file of arguments. `also` has words that may hold spaces."""
        self._add_variables(text)
        words = [*filter(None, _SEPARATORS.split(text)), *(word for word in also if " " in word)]
        for previous, word in zip(["", *words], words, strict=False):
            if previous == "-m" or re.fullmatch(r"[\w.]+:[\w.]+", word):  # A module, or a `module:Class`.
                module = word.partition(":")[0]
                self.add_modules([module, f"{module}.__main__"])
            elif word.startswith("@") or previous == "--flagfile":
                name = word.removeprefix("@")
                if (arguments := self._add_text(folder / name, name, self.inputs.config_files)) is not None:
                    self.add_command(arguments, folder)
            elif _is_config(word, previous):
                self._add_config(folder / word, word, self.inputs.config_files)
            elif word.endswith(".py"):
                is_program = re.search(r"python[\d.]*$", previous) or os.path.realpath(folder / word) in self._seen
                if _PYTHON_CONFIG.search(f"{previous} {word}") and not is_program:
                    self._add_config(folder / word, word, self.inputs.config_files)
                self.add_python(folder / word, word)
            elif word.endswith(".json"):
                self._add_text(folder / word, word, self.inputs.code)
            elif _is_script(folder, word) and (script := self._add_text(folder / word, word, self.inputs.code)):
                self.add_command(script, folder)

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
        """A text in the source, which may name a variable that the program reads or a config file that it opens."""
        self._add_variable(text)
        if _is_config(text, ""):
            for root in reversed(self._roots):
                self._add_config(root / text, text, self.inputs.code)

    def _add_config(self, path: Path, label: str, into: dict[str, str]) -> None:
        """Add a config file and those it includes. Other files that it names may be outputs, so they count as code."""
        if (text := self._add_text(path, label, into)) is None:
            return
        self._add_variables(text)
        key = ""
        for word in filter(None, _SEPARATORS.split(text)):
            is_included = _INCLUDE_KEY.search(key) is not None
            if _is_config(word, key) or (is_included and word.endswith((".py", ".json"))):
                for root in (path.parent, *self._roots):
                    file = Path(os.path.normpath(root / word))
                    self._add_config(file, self._label(file), into if is_included else self.inputs.code)
            else:
                key = word

    def _add_text(self, path: Path, label: str, into: dict[str, str]) -> str | None:
        """Returns the file's text, unless it has been added already or there is no such file."""
        if (data := _read(path)) is None:
            return None
        visit = os.path.realpath(path), into is self.inputs.code
        if visit in self._texts or len(self._texts) >= _MOST_FILES:
            return None
        self._texts.add(visit)
        text = config_text.normalized(path.name, data)
        into[label] = run_inputs.digest(text.encode(errors="backslashreplace"))
        return text

    def _add_variables(self, text: str) -> None:
        for name in _VARIABLE.findall(text):
            self._add_variable(name)

    def _add_variable(self, name: str) -> None:
        if name.isidentifier() and name in os.environ and run_inputs.is_shell_setting(name, os.environ[name]):
            self._variables[name] = run_inputs.digest(os.fsencode(os.environ[name]))

    def _parse(self, path: Path, label: str, data: bytes) -> list[tuple[Path, str]]:
        """Record a Python file's digest, and return the files that it imports."""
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
            self._add_config(file, self._label(file), self.inputs.code)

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


def _is_script(folder: Path, word: str) -> bool:
    is_program = word.startswith("./") and os.access(folder / word, os.X_OK)
    return word.endswith((".sh", ".bash")) or (is_program and (_read(folder / word) or b"").startswith(b"#!"))


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes() if path.is_file() and path.stat().st_size <= _LARGEST_FILE else None
    except (OSError, ValueError):
        return None
