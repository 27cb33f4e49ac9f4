"""Spare forks populate the pages of a first step. This counts page faults, and times nothing."""

import json
import subprocess
import sys

PROGRAM = """
import gc, json, os, resource, threading
import torch, torch._dynamo
from workers.child import working_set

working_set._TIMEOUT_S = 120

def first_step(pages):
    reading, writing = os.pipe()
    if (pid := os.fork()) == 0:
        working_set.populate(pages)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        model = torch.nn.Linear(4, 1)
        model(torch.ones(2, 4)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
        os.write(writing, json.dumps([faults, model.weight.tolist()]).encode())
        os._exit(0)
    os.waitpid(pid, 0)
    return json.loads(os.read(reading, 4096))

gc.freeze()
pages = working_set.measure()
found = {"plain": first_step([]), "populated": first_step(pages)}
found["left"] = [torch.distributed.is_initialized(), threading.active_count()]
working_set._first_step = lambda: 1 / 0
print(json.dumps(found | {"after_an_error": working_set.measure()}))
"""


def test_a_populated_fork_computes_the_same_with_a_fraction_of_the_page_faults():
    found = json.loads(subprocess.run([sys.executable, "-c", PROGRAM], stdout=subprocess.PIPE, check=True).stdout)
    (faults, weights), (fewer, same_weights) = found["plain"], found["populated"]
    assert same_weights == weights
    assert fewer < faults / 2
    assert found["left"] == [False, 1]
    assert found["after_an_error"] == []
