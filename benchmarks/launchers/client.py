"""A client in a process of its own, so that it can be of another release than the benchmarks' own process.

Each line of its input is a JSON list of a command and its options. It answers with the time at which it began to
submit, and then with the job's id and the state in which it ended.
"""

import json
import sys
import time

import fleet

if __name__ == "__main__":
    fleet.init()
    print(json.dumps([fleet.__version__, fleet.__file__]), flush=True)
    for line in sys.stdin:
        command, options = json.loads(line)
        began = time.monotonic()
        job = fleet.submit(command, **options)
        print(json.dumps(began), flush=True)
        state = job.wait(300)
        print(json.dumps([job.id, state if state == "succeeded" else "\n".join([state, *job.logs()])]), flush=True)
