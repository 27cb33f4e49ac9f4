"""Recognises other tools' launchers. Fleet starts the ranks itself, so one inside each rank trains a second time."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

_PROGRAMS = {"torchrun": "torchrun", "accelerate-launch": "accelerate launch", "deepspeed": "deepspeed"}
_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torch.distributed.launch",
    "accelerate.commands.launch": "accelerate launch",
    "deepspeed.launcher.runner": "deepspeed",
}
_NODE_COUNTS = ("nnodes", "num-machines", "num-nodes")


@dataclass(frozen=True)
class Launcher:
    name: str
    options: dict[str, str]
    """By name, with dashes for underscores and none in front."""

    def spans_nodes(self, variables: Mapping[str, str]) -> bool:
        """Whether it is set up for several nodes, in which case the ranks' launchers join in one training."""
        counts = [self.options.get(name, "1") for name in _NODE_COUNTS] + [variables.get("PET_NNODES", "1")]
        return "no-ssh" in self.options or any(count not in ("1", "1:1") for count in counts)

    def refusal(self, workers: int) -> str:
        layer = "python -m fleet.launch.deepspeed " if self.name == "deepspeed" else ""
        return (
            f"each of the {workers} ranks would start its own {self.name}, and so its own separate training. Fleet "
            f"starts the ranks itself, so leave {self.name} and its options out: fleet run --workers {workers} "
            f"{'-- ' if layer else ''}{layer}SCRIPT.py ARGS"
        )


def find(command: Sequence[str]) -> Launcher | None:
    """The launcher that a command, or a process's command line, runs."""
    words = list(command)
    if words and re.fullmatch(r"(.*/)?python[\d.]*", words[0]):
        words = list(itertools.dropwhile(lambda word: re.fullmatch(r"-[^m]", word), words[1:]))
    program = words[0].rpartition("/")[2] if words else ""
    if program == "-m" and len(words) > 1:
        name, arguments = _MODULES.get(words[1]), words[2:]
    elif (program, words[1:2]) == ("accelerate", ["launch"]):
        name, arguments = "accelerate launch", words[2:]
    else:
        name, arguments = _PROGRAMS.get(program), words[1:]
    if name is None:
        return None
    own = list(itertools.takewhile(lambda word: not word.endswith(".py"), arguments))
    options = {}
    for word, following in itertools.pairwise([*own, ""]):
        if word.startswith("--"):
            option, equals, value = word[2:].partition("=")
            options[option.replace("_", "-")] = value if equals else following
    return Launcher(name, options)
