"""What every launch layer does. Fleet has started the ranks already, so a layer only prepares one and runs it."""

import os
import shutil
import signal
import socket
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from fleet.model import layers
from fleet.model.errors import SpecError
from fleet.system import interpreter
from fleet.train import link

_STARTED_WITH = dict(os.environ)
_IGNORED_BECAUSE = {
    "the job's spec gives the number of ranks": "nproc-per-node num-gpus num-accelerators np num-proc",
    "Fleet chooses the nodes": "nnodes node-rank num-nodes H hosts hostfile include exclude",
    "Fleet arranges where the ranks meet": "master-addr master-port standalone rdzv-backend rdzv-endpoint rdzv-id",
    "the job's max_failures decides on restarts": "max-restarts reset-limit",
    "each rank's output is in the job's log": "log-dir redirects tee output-filename enable-each-rank-log",
}


def begin(argv: Sequence[str]) -> layers.Line:
    """Parse the command line. Outside a job, set the variables of a single rank."""
    if list(argv) in (["-h"], ["--help"]):
        print(f"usage: python -m LAYER {layers.USAGE}")
        sys.exit(0)
    if "RANK" not in os.environ:
        _set_single_rank_variables()
    try:
        return layers.parse(argv)
    except SpecError as error:
        refuse(str(error))


def say(text: str) -> None:
    if os.environ["RANK"] == "0":
        print(f"fleet: {text}", file=sys.stderr, flush=True)


def refuse(text: str, code: int = 2) -> NoReturn:
    print(f"fleet: {text}", file=sys.stderr, flush=True)
    sys.exit(code)


def ignore(options: Iterable[layers.Option]) -> None:
    for option in options:
        why = next((f": {text}" for text, names in _IGNORED_BECAUSE.items() if option.name in names.split()), "")
        say(f"warning: the launcher's option {option.written} has no effect{why}")


def job_python() -> str:
    return os.environ.get(interpreter.JOB_PYTHON_VARIABLE, sys.executable)


def run(line: layers.Line) -> None:
    if line.trial:
        if job_python() != sys.executable:
            refuse(f"a Trial needs this version of fleet-train, which {job_python()} lacks")
        from fleet.launch.pytorch import run_trial

        run_trial(line.trial)
    elif program := for_this_process(line.command):
        run_here(program)
    else:
        _exec(line.command)


def for_this_process(command: list[str]) -> dict[str, Any] | None:
    """The Python program that the command runs, if running it here would change nothing."""
    found = shutil.which(_executable(command))
    if not (found and interpreter.is_same(found, sys.executable)):
        return None
    program = interpreter.parse(command[1:], Path.cwd())
    if program is None or (program["kind"] == "script" and not os.path.isfile(program["target"])):
        return None
    if why := _reason_for_fresh_interpreter(program):
        say(f"the command starts in a fresh interpreter, which is slower: {why}")
        return None
    return program


def run_here(program: dict[str, Any]) -> None:
    layer = getattr(sys.modules["__main__"], "__file__", None)
    if sys.path[0] in ("", os.getcwd(), layer and os.path.dirname(os.path.realpath(layer))):
        del sys.path[0]  # Python put it there for the layer.
    interpreter.prepare_main(program)
    interpreter.run(program)


def for_another_process(command: list[str]) -> tuple[list[str], dict[str, str]]:
    """The command and its variables. The first process under it to import `fleet.train` becomes the rank."""
    executable = _executable(command)
    if shutil.which(executable) is None:
        refuse(f"cannot run {executable}: there is no such executable", 127)
    sys.stdout.flush()
    sys.stderr.flush()
    ours = (link.OWNER_VARIABLE, interpreter.JOB_PYTHON_VARIABLE)
    return [executable, *command[1:]], {name: value for name, value in os.environ.items() if name not in ours}


def _exec(command: list[str]) -> NoReturn:
    command, environment = for_another_process(command)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and that would be inherited.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        refuse(f"cannot run {command[0]}: {error.strerror}", 126)


def _executable(command: list[str]) -> str:
    return job_python() if command[0] in ("python", "python3") else command[0]


def _reason_for_fresh_interpreter(program: dict[str, Any]) -> str | None:
    if changed := interpreter.changed_startup_variables(_STARTED_WITH, os.environ):
        return f"the layer sets {changed[0]}, which is read when Python or torch starts"
    if "numpy" in sys.modules and (why := interpreter.why_needs_fresh_start(program)):
        return why
    imported = {name: module for name, module in sys.modules.items() if "." not in name and name[:2] != "__"}
    origins = {name: getattr(module, "__file__", None) for name, module in imported.items()}
    entry = interpreter.shadowed(program["path"], origins)
    return f"{entry} has the name of a module that is already imported" if entry else None


def _set_single_rank_variables() -> None:
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK"), "0"))
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE"), "1"))
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as free:
        os.environ.setdefault("MASTER_PORT", str(free.getsockname()[1]))
