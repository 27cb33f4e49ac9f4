"""What the scheduling commands and options refuse."""

import shlex
import sys

import pytest

from fleet.cli import main
from tests.harness import script

REFUSED = {
    "why no-such-job": "no-such-job",
    "priority no-such-job 1": "no-such-job",
    "priority job high": "Invalid value for 'P'",
    "drain no-such-node": "there is no node 'no-such-node'",
    "undrain no-such-node": "there is no node 'no-such-node'",
    "drain a --deadline soon": "--deadline takes a number of seconds",
    "drain a --deadline -1": "--deadline takes a number of seconds",
    "drain a --deadline nan": "--deadline takes a number of seconds",
    "drain a --timeout -1": "--timeout",
    "drain a --timeout nan": "--timeout",
    "pools --add 'a b'": "pool: should be up to 100 letters",
    "pools --add ''": "pool: ",
    "project p": "give --weight, --quota or --limit",
    "project a/b --weight 1": "project: should be up to 100 letters",
    "project p --weight 1 --pool absent": "there is no pool 'absent'",
    "project p --weight 0": "above 0",
    "project p --weight nan": "above 0",
    "project p --quota CPU": "--quota",
    "project p --quota CPU=-1": "0 or more",
    "project p --quota GPU=nan": "0 or more",
    "project p --limit GPU=many": "0 or more",
    "project p --quota licence=1": "takes CPU or GPU, not",
    "project p --limit memory=1": "or a custom resource, not",
    "worker --pool 'a b'": "pool: should be up to 100 letters",
    "submit --pool absent train.py": "there is no pool 'absent'",
    "submit --project '' train.py": "project: ",
    "submit --workers 4:2 train.py": "the least, 4, is more than the most, 2",
    "submit --workers 0:2 train.py": "greater than or equal to 1",
    "submit --workers 2: train.py": "workers",
    "submit --workers 1:2:3 train.py": "workers",
    "submit --time-limit 0 train.py": "greater than 0",
    "submit --time-limit soon train.py": "time_limit_s",
    "submit --if-unplaceable maybe train.py": "'wait' or 'fail'",
    "submit --priority 99999999999 train.py": "priority",
    "submit --after '' train.py": "after",
    "submit --cpus-per-worker -1 train.py": "greater than or equal to 0",
    "submit --gpus-per-worker nan train.py": "finite",
    "submit --resource licence=-1 train.py": "greater than or equal to 0",
    "submit --resource licence=nan train.py": "resources_per_worker.licence",
    "submit --memory-per-worker -1 train.py": "memory_per_worker",
}


def test_bad_arguments_are_refused_in_words_and_change_nothing(cluster, monkeypatch, capsys):
    script("pass")
    monkeypatch.setenv("COLUMNS", "200")
    accepted = {}
    for command, words in REFUSED.items():
        monkeypatch.setattr(sys, "argv", ["fleet", *shlex.split(command)])
        with pytest.raises(SystemExit) as ending:
            main()
        said = capsys.readouterr().err
        if ending.value.code not in (1, 2) or words not in said:
            accepted[command] = ending.value.code, said
    assert not accepted, str(accepted)
    assert not any(node["closure"] for node in cluster.nodes().values())
    assert cluster.is_idle()
