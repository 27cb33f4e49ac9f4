"""A rank that a SIGTERM from outside has cut short has not succeeded, whatever its exit code."""

import os
import signal
from pathlib import Path

import pytest

import fleet
from tests.harness import log_of, pids, run, script, start, until

# This knows nothing of Fleet. `trains` gives it an optimizer, and `reports` makes it use Fleet after all.
GRACEFUL = """
    import os, pathlib, signal, sys, time
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    if "trains" in sys.argv:
        import torch
        optimizer = torch.optim.SGD([torch.zeros(1)])
    if "reports" in sys.argv:
        import fleet.train
        fleet.train.report({})
    pathlib.Path("pid.tmp").write_text(str(os.getpid())), os.rename("pid.tmp", "pid")
    time.sleep(200)
"""
UNTIL_READY = "until [ -e pid ]; do sleep 0.05; done"
LAUNCHER = """
    import os, subprocess, sys, time
    child = subprocess.Popen([sys.executable, "graceful.py", "trains"])
    while "stops" in sys.argv and not os.path.exists("pid"):
        time.sleep(0.05)
    if "stops" in sys.argv:
        child.terminate()
    sys.exit(child.wait())
"""


def submit(line):
    script(GRACEFUL, "graceful.py"), script(LAUNCHER, "launcher.py")
    return fleet.submit(["bash", "-c", f"cd {Path.cwd()}; {line}"])


@pytest.mark.parametrize(
    "line",
    [
        "exec python graceful.py",
        "python -c pass; python graceful.py; echo done",
        "python graceful.py trains & wait",
        "PYTHONPATH=. python graceful.py reports & wait",
        "python launcher.py",
        "timeout -k 1 24h python graceful.py",
    ],
)
def test_a_sigterm_from_outside_is_noticed_in_a_python_that_fleet_did_not_start(cluster, line):
    job = submit(line)
    until(Path("pid").exists)
    os.kill(int(Path("pid").read_text()), signal.SIGTERM)
    assert job.wait(60) == "failed"
    assert job.status()["error"]["type"] == "SIGTERM"


@pytest.mark.parametrize(
    "line",
    [
        f"python graceful.py & {UNTIL_READY}; kill $!; wait",
        f"set -m; python graceful.py & {UNTIL_READY}; kill $!; wait",
        "timeout -k 60 -s TERM 0.1m bash -c 'python graceful.py; true'; sleep 1; test -e pid",
        "python launcher.py stops",
    ],
)
def test_a_job_may_stop_its_own_processes(cluster, line):
    job = submit(line)
    assert job.wait(100) == "succeeded", log_of(job)


def test_a_script_sees_its_own_handler_and_can_pickle_kill(cluster):
    run("""
        import pickle
        handler = lambda *_: None
        assert signal.signal(signal.SIGTERM, handler) is signal.SIG_DFL
        assert signal.getsignal(signal.SIGTERM) is signal.signal(signal.SIGTERM, signal.SIG_IGN) is handler
        assert pickle.loads(pickle.dumps(os.kill)) is os.kill
        type("Server", (), {"kill": os.kill})().kill(os.getpid(), 0)
    """)


def test_a_rank_that_exits_with_0_on_a_sigterm_from_outside_has_not_finished_and_its_save_is_kept(cluster):
    source = """
        saved = Path(os.environ["FLEET_CHECKPOINT_DIR"], "step")
        if saved.exists():
            sys.exit(print("resumed at", saved.read_text()))
        signal.signal(signal.SIGTERM, lambda *_: (saved.write_text("4"), os._exit(0)))
        print("has begun")
        signal.pause()
    """
    job = start(source, max_failures=1)
    until(lambda: "has begun" in log_of(job))
    os.kill(pids(job)[0], signal.SIGTERM)
    assert job.wait(60) == "succeeded"
    assert "resumed at 4" in log_of(job)
    assert job.status()["attempts"][0]["error"]["type"] == "SIGTERM"


def test_a_sigterm_that_a_rank_sends_to_its_own_child_is_not_held_against_it(cluster):
    run("""
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        if (child := os.fork()) == 0:
            signal.raise_signal(signal.SIGTERM)
        os.waitpid(child, 0)
    """)


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
@pytest.mark.parametrize("sender", ["under asyncio", "after asyncio", "child"])
def test_a_sigterm_is_noticed_in_a_rank_that_gives_its_event_loop_a_handler_but_not_in_its_child(cluster, sender, loop):
    source = f"""
        import asyncio, {loop}

        async def main():
            stopping = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
            if {sender!r} == "under asyncio":
                signal.raise_signal(signal.SIGTERM)
                await stopping.wait()
            elif {sender!r} == "child":
                if (child := os.fork()) == 0:
                    signal.raise_signal(signal.SIGTERM), os._exit(0)
                os.waitpid(child, 0)

        {loop}.run(main())
        if {sender!r} == "after asyncio":
            signal.signal(signal.SIGTERM, lambda *_: None), signal.raise_signal(signal.SIGTERM)
    """
    if sender == "child":
        run(source)
    else:
        assert run(source, "failed", max_failures=0).status()["error"]["type"] == "SIGTERM"
