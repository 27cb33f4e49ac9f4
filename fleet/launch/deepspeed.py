"""The launch layer for programs that are written for DeepSpeed's launcher."""

import os
import shlex
import sys
from pathlib import Path

from fleet.launch import layer_runtime

_ALWAYS = ("no-local-rank", "no-ssh", "no-ssh-check")
_FROM_TORCHRUN = {"CROSS_RANK": "GROUP_RANK", "CROSS_SIZE": "GROUP_WORLD_SIZE", "LOCAL_SIZE": "LOCAL_WORLD_SIZE"}
_PLACE = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT", "CUDA_VISIBLE_DEVICES")


def main() -> None:
    line = layer_runtime.begin(sys.argv[1:])
    layer_runtime.ignore(option for option in line.options if option.name not in _ALWAYS)
    for folder in (Path(os.path.expanduser("~")), Path()):
        _load_variables(folder / os.environ.get("DS_ENV_FILE", ".deepspeed_env"))
    os.environ.update({name: os.environ[source] for name, source in _FROM_TORCHRUN.items() if source in os.environ})
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    if line.trial:
        layer_runtime.say("the Trial runs on DDP rather than DeepSpeed, unless it is a DeepSpeedTrial")
    layer_runtime.run(line)


def _load_variables(file: Path) -> None:
    for number, text in enumerate(file.read_text().splitlines() if file.is_file() else [], start=1):
        if not text.strip() or text.lstrip().startswith("#"):
            continue
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (equals and name.isidentifier()):
            layer_runtime.refuse(f"line {number} of {file} is not NAME=VALUE")
        if name in _PLACE or name in _FROM_TORCHRUN.values():
            layer_runtime.say(f"warning: {name} in {file} has no effect: Fleet sets it for each rank")
            continue
        try:
            os.environ[name] = " ".join(shlex.split(value)) if value.startswith(("'", '"')) else value
        except ValueError:
            layer_runtime.refuse(f"line {number} of {file} has a quote that is not closed")


if __name__ == "__main__":
    main()
