"""For a launch layer of your own: set up what you need, then call `run`."""

import sys
from collections.abc import Sequence

from fleet.launch import layer_runtime

__all__ = ["run"]


def run(argv: Sequence[str] | None = None) -> None:
    """Run `--trial module:Class` or a command as this rank. `argv` defaults to the layer's own arguments.

    A Python command runs in this process if it can, and then this returns or raises when it does. Any other
    command replaces the process.
    """
    line = layer_runtime.begin(sys.argv[1:] if argv is None else argv)
    layer_runtime.ignore(line.options)
    layer_runtime.run(line)
