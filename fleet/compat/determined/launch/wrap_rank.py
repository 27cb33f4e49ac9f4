"""`wrap_rank RANK [--] COMMAND…` runs the command. The job's log already tags each line with its rank."""

import os
import sys

if __name__ == "__main__":
    words = sys.argv[2:] if sys.argv[1:2] == ["--no-redirect-stdio"] else sys.argv[1:]
    command = words[2:] if words[1:2] == ["--"] else words[1:]
    if not command:
        sys.exit("usage: python -m determined.launch.wrap_rank RANK [--] COMMAND...")
    os.execvp(command[0], command)
