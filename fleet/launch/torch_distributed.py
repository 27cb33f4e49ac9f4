"""The launch layer for programs that are written for torchrun."""

import os
import sys

from fleet.launch import layer_runtime


def main() -> None:
    line = layer_runtime.begin(sys.argv[1:])
    for option in line.options:
        if option.name == "role" and option.value:
            os.environ["ROLE_NAME"] = option.value
        else:
            layer_runtime.ignore([option])
    layer_runtime.run(line)


if __name__ == "__main__":
    main()
