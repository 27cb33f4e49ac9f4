"""The launch layer for programs that are written for torchrun."""

import os
import sys

from fleet.launch import ranks


def main() -> None:
    line = ranks.begin(sys.argv[1:])
    for option in line.options:
        if option.name == "role" and option.value:
            os.environ["ROLE_NAME"] = option.value
        else:
            ranks.ignore([option])
    ranks.run(line)


if __name__ == "__main__":
    main()
