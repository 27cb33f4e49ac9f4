"""Scripts and commands run as they would under torchrun."""

import gzip
import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import fleet
from tests.harness import attempt, cli, gone, log_of, reported, run, script, start, until

DDP = """
    import hashlib, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Dropout(0.1), torch.nn.Linear(32, 1))
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters())
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(20):
        optimizer.zero_grad()
        model(torch.randn(16, 8)).square().mean().backward()
        optimizer.step()
    weights = torch.cat([p.detach().flatten() for p in model.parameters()])
    print(f"weights {hashlib.sha256(weights.numpy().tobytes()).hexdigest()}\\n", end="", flush=True)
    dist.barrier()
    dist.destroy_process_group()
"""


def test_ddp_gives_the_same_weights_as_under_torchrun(cluster, monkeypatch):
    """Only the weights are taken from torchrun: there, a gloo thread can abort a rank while Python shuts down."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *options, script(DDP)]
    ended = subprocess.run(torchrun, capture_output=True, text=True, check=False)
    expected = re.findall(r"weights (\w+)", ended.stdout)
    assert len(expected) == 2, ended.stderr
    for placement in ("STRICT_PACK", "STRICT_SPREAD"):
        shown = cli("run", "--workers", 2, "--placement", placement, "train.py").stdout
        assert re.findall(r"weights (\w+)", shown) == expected


def test_ranks_get_torchruns_variables_and_no_redis_password(cluster):
    job = run("train.report(dict(os.environ))", workers=4, env={"MINE": "a b=c"})
    seen = [reported(job, rank)[0] for rank in range(4)]
    places = [(v["RANK"], v["LOCAL_RANK"], v["GROUP_RANK"], v["FLEET_NODE"]) for v in seen]
    assert places == [("0", "0", "0", "a"), ("1", "1", "0", "a"), ("2", "0", "1", "b"), ("3", "1", "1", "b")]
    same = {"WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "2", "TORCHELASTIC_RESTART_COUNT": "0", "FLEET_ATTEMPT": "1"}
    for variables in seen:
        assert variables.items() >= {**same, "FLEET_JOB_ID": job.id, "MINE": "a b=c"}.items()
        assert (variables["MASTER_ADDR"], variables["MASTER_PORT"]) == (seen[0]["MASTER_ADDR"], seen[0]["MASTER_PORT"])
        assert cluster.redis.url not in variables.values()


LISTENING = """
    import json, os, psutil, torch.distributed as dist
    dist.init_process_group("gloo")
    port = int(os.environ["MASTER_PORT"])
    print("on", [c.laddr.ip for c in psutil.net_connections("tcp") if c.status == "LISTEN" and c.laddr.port == port])
    dist.barrier()
    dist.destroy_process_group()
"""


def test_a_store_that_rank_0_hosts_listens_only_on_loopback(cluster):
    script("print('the job has its own sitecustomize')", "lib/sitecustomize.py")
    fresh = {"workers": 2, "env": {"PYTHONPATH": "lib"}}
    jobs = [fleet.submit(script(LISTENING)), fleet.submit(["sh", "-c", "python train.py"], **fresh)]
    for job in jobs:
        assert job.wait(200) == "succeeded", log_of(job)
        assert "[rank 0] on ['127.0.0.1']" in log_of(job)
    assert "the job has its own sitecustomize" in log_of(jobs[1])


def test_a_scripts_arguments_are_its_own(cluster):
    script("import json, sys; print(json.dumps([__name__, sys.argv]))")
    arguments = ["--workers", "9", "--help", "a b", "$HOME;", "", "é"]
    shown = cli("run", "train.py", *arguments).stdout.removeprefix("[rank 0] ")
    assert json.loads(shown) == ["__main__", ["train.py", *arguments]]


def test_any_command_runs_and_its_exit_code_is_passed_on(cluster):
    shown = cli("run", "--workers", 2, "--", "sh", "-c", "echo rank $RANK of $WORLD_SIZE").stdout
    assert sorted(shown.splitlines()) == ["[rank 0] rank 0 of 2", "[rank 1] rank 1 of 2"]
    assert "exited with code 7: no luck" in cli("run", "--", "sh", "-c", "echo no luck >&2; exit 7", code=7).stderr


def test_modules_and_inline_code_run(cluster):
    script("", "tool/__init__.py")
    script("import sys; print(__name__, __package__, sys.argv[1:])", "tool/__main__.py")
    assert cli("run", "--", "python", "-m", "tool", "x").stdout == "[rank 0] __main__ tool ['x']\n"
    assert cli("run", "--", "python", "-c", "import sys; print(sys.argv)", "x").stdout == "[rank 0] ['-c', 'x']\n"


def test_a_script_under_a_shell_wrapper_can_report(cluster):
    script("from fleet import train; train.report({'rank': train.get_context().get_world_rank()})")
    job = fleet.submit(["sh", "-c", "python train.py; true"], workers=2)
    assert job.result().metrics == {"rank": 0}
    assert reported(job, 1) == [{"rank": 1}]


@pytest.mark.parametrize("module", ["workers", "random"])
def test_a_users_own_module_wins(cluster, module):
    script("MINE = True", f"{module}.py")
    script(f"import {module}; print({module}.MINE)")
    assert cli("run", "train.py").stdout == "[rank 0] True\n"


def test_forked_ranks_do_not_share_random_state_and_use_their_cpus(cluster):
    source = """
        import random, numpy, torch
        train.report({"draws": [random.random(), numpy.random.rand(), torch.rand(1).item()],
                      "threads": torch.get_num_threads()})
    """
    job = run(source, workers=2)
    first, second = reported(job, 0)[0], reported(job, 1)[0]
    assert not set(first["draws"]) & set(second["draws"])
    assert first["threads"] == 1
    assert reported(run(source, cpus_per_worker=2))[0]["threads"] == 2


def test_a_variable_that_python_reads_at_start_takes_effect(cluster):
    source = "train.report({'hash': hash('x'), 'warm': 'torch' in sys.modules})"
    expected = subprocess.check_output([sys.executable, "-c", "print(hash('x'))"], env={"PYTHONHASHSEED": "7"})
    job = run(source, env={"PYTHONHASHSEED": "7"})
    assert reported(job) == [{"hash": int(expected), "warm": False}]
    assert "PYTHONHASHSEED differs" in log_of(job)
    assert reported(run(source))[0]["warm"]


def test_exit_handlers_threads_and_open_files_are_finished_as_python_would(cluster):
    job = run("""
        import atexit, gzip, threading
        left_open, zipped = open("open.txt", "w"), gzip.open("open.gz", "wt")
        left_open.write("kept"), zipped.write("kept")
        atexit.register(print, "exit handler")
        threading.Thread(target=lambda: (threading.main_thread().join(), print("late thread"))).start()
    """)
    assert list(job.logs(0)) == ["[rank 0] late thread", "[rank 0] exit handler"]
    job.download("got")
    assert Path("got/outputs/open.txt").read_text() == "kept"
    assert gzip.decompress(Path("got/outputs/open.gz").read_bytes()) == b"kept"


LOADER = """
    import torch
    if __name__ == "__main__":
        loader = torch.utils.data.DataLoader(range(8), num_workers=1, persistent_workers=True,
                                             multiprocessing_context=os.environ["METHOD"])
        train.report({"total": sum(batch.item() for batch in loader)})
        if "STAY" in os.environ:
            os.system("setsid sleep 1000 &")
            train.report({})
            signal.pause()
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_data_loader_workers_run(cluster, method):
    assert reported(run(LOADER, env={"METHOD": method})) == [{"total": 28}]


@pytest.mark.parametrize("end", ["cancel", "kill the worker"])
def test_a_job_with_data_loader_workers_leaves_no_descendant(new_cluster, end):
    own = new_cluster().start("a")
    job = start(LOADER, workers=2, env={"METHOD": "fork", "STAY": "1"})
    until(lambda: len(job.metrics()) == 4)
    ranks = [psutil.Process(rank["pid"]) for rank in attempt(job)["ranks"]]
    family = [member.pid for rank in ranks for member in (rank, *rank.children(recursive=True))]
    assert len(family) == 6
    if end == "cancel":
        job.cancel()
        assert job.wait(60) == "cancelled"
    else:
        family += [member.pid for member in own.workers["a"].family()]
        own.workers["a"].kill()
    until(lambda: all(map(gone, family)), "every descendant to end")


def test_a_taken_rendezvous_port_is_replaced(cluster):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        job = run(DDP, workers=2, env={"MASTER_PORT": str(port)})
    assert f"port {port} is taken" in log_of(job)


def test_the_rank_that_raised_leads_the_error_while_its_peers_wait(cluster):
    script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        def step():
            raise ValueError("bad batch")
        if dist.get_rank() == 2:
            step()
        dist.all_reduce(torch.ones(1))
    """)
    done = cli("run", "--workers", 4, "--name", "raises", "train.py", code=1)
    assert "failed: rank 2 on b failed with ValueError" in done.stderr
    assert (done.stdout + done.stderr).count("Traceback") == 1
    error = json.loads(cli("status", "raises", "--json").stdout)["error"]
    assert (error["rank"], error["node"], error["type"], error["message"]) == (2, "b", "ValueError", "bad batch")
    assert re.findall(r'File ".*/(.*)", line \d+, in (.*)', error["traceback"]) == [
        ("train.py", "<module>"),
        ("train.py", "step"),
    ]
    assert [node["used"] for node in json.loads(cli("nodes", "--json").stdout)] == [{}, {}]


def test_a_killed_rank_is_named_with_a_hint_about_memory(cluster):
    job = run("os.kill(os.getpid(), 9) if RANK == 1 else signal.pause()", "failed", workers=2)
    error = job.status()["error"]
    assert (error["rank"], error["type"]) == (1, "SIGKILL")
    assert "out of memory" in error["message"]


def test_odd_output_does_not_break_the_log(cluster):
    job = run(r"""
        os.write(1, b"latin \xe9\x00 bytes\n")
        os.write(1, b"".join(b"\r%d%%" % n for n in range(101)) + b"\n")
        os.write(1, b"windows\r\n\x1b]0;title\x07\x1b[2J\x1b[31mred\x1b[0m\n")
        print("x" * 3_000_000)
        print("no newline", end="")
    """)
    lines = [line.removeprefix("[rank 0] ") for line in job.logs(0)]
    assert lines[:4] == ["latin \\xe9 bytes", "100%", "windows", "red"]
    assert "".join(lines[4:-1]) == "x" * 3_000_000
    assert lines[-1] == "no newline"


def test_a_job_in_which_only_rank_0_reports_completes_with_all_its_metrics(cluster):
    job = run("[train.report({'step': step}) for step in range(500) if RANK == 0]", workers=3)
    assert job.result().metrics_history == [{"step": step} for step in range(500)]


def test_two_hundred_jobs_in_a_row_leave_nothing_behind(cluster):
    def held():
        return [psutil.Process(worker.pid).num_fds() for worker in cluster.workers.values()]

    script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.ones(1)
        dist.all_reduce(total)
        assert total == 2
        dist.destroy_process_group()
    """)
    for number in range(200):
        job = fleet.submit("train.py", workers=2, placement=("PACK", "SPREAD")[number % 2])
        assert job.wait(60) == "succeeded", log_of(job)
        if number == 20:
            early = held()
    until(cluster.is_idle)
    until(lambda: not list(cluster.folder.glob("home/nodes/*/attempts/*")), "attempts' folders to be removed")
    assert all(now <= before + 20 for now, before in zip(held(), early, strict=True))
