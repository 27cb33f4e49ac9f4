"""`python -m fleet.compat SCRIPT ARGS…` runs a program in which `import ray` and `import determined` give Fleet."""

import os
import sys
from pathlib import Path

from fleet.compat import importing
from fleet.system import compat_variables, interpreter

_USAGE = """usage: python -m fleet.compat SCRIPT [ARGS...]
       python -m fleet.compat -m MODULE [ARGS...]

Runs a program that was written for Ray or Determined on Fleet, with no edit."""


def main() -> None:
    arguments = sys.argv[1:]
    if arguments[:1] in (["-h"], ["--help"]):
        print(_USAGE)
        return
    if (program := interpreter.parse(arguments, Path.cwd())) is None:
        sys.exit(_USAGE)
    if program["kind"] == "script" and not os.path.isfile(program["target"]):
        sys.exit(f"there is no script {program['argv'][0]} in {Path.cwd()}")
    compat_variables.enable(importing.FACES)
    importing.install_from_environment()
    if program["kind"] == "script" and sys.path[:1] == [os.getcwd()]:
        del sys.path[0]  # `-m` put it there, and Python would not have for a script.
    interpreter.prepare_main(program)
    interpreter.run(program)


if __name__ == "__main__":
    main()
