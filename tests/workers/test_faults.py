"""What a worker owes each job whatever its ranks, its helper processes and other jobs do."""

import asyncio
import signal
import threading
import types

import psutil
import pytest

from tests.harness import Gate, log_of, pids, reported, run, start, until

ON_A = {"label_selector": {"zone": "east"}}


def test_jobs_that_start_from_one_checkpoint_cannot_write_to_each_others_files(cluster):
    first = run("save({}, {'weights': 'shared'})", **ON_A).checkpoints()[0]["path"]
    source = """
        weights = Path(os.environ["FLEET_CHECKPOINT_DIR"], "weights")
        print("has begun"), wait_for(os.environ["NAME"])
        train.log({"found": weights.read_text()})
        weights.write_text(os.environ["NAME"])
    """
    jobs = {name: start(source, start_from=first, env={"NAME": name}, **ON_A) for name in ("one", "other")}
    until(lambda: all("has begun" in log_of(job) for job in jobs.values()))
    for name, job in jobs.items():
        Gate.open(name)
        assert (job.wait(60), reported(job)) == ("succeeded", [{"found": "shared"}])


def test_writing_to_the_latest_checkpoints_folder_changes_neither_its_upload_nor_the_cache(cluster):
    source = """
        save({}, {"weights": "saved"}, checkpoint_upload_mode=train.CheckpointUploadMode.SYNC)
        weights = Path(train.get_checkpoint().path, "weights")
        train.log({"links": weights.stat().st_nlink, "holds": weights.read_text()})
    """
    assert reported(run(source))[-1] == {"links": 1, "holds": "saved"}


@pytest.mark.parametrize("handler", ["raise TimeoutError", "train.log({'from': 'handler'})"])
def test_a_signal_in_the_middle_of_a_large_report_spoils_no_other(cluster, handler):
    source = f"""
        import socket
        sendall = socket.socket.sendall
        def interrupted(connection, data):
            socket.socket.sendall = sendall
            sendall(connection, data[:300_000]), signal.raise_signal(signal.SIGALRM)
            sendall(connection, data[300_000:])
        def on_alarm(*_):
            {handler}
        signal.signal(signal.SIGALRM, on_alarm)
        for n in range(200):
            train.report({{"n": n}})
        socket.socket.sendall = interrupted
        try:
            train.log({{"large": "x" * 900_000}})
        except TimeoutError:
            pass
        train.report({{"n": 200}})
    """
    rows = reported(run(source))
    assert [row["n"] for row in rows if "n" in row] == list(range(201))
    others = sorted(name for row in rows for name in row if name != "n")
    assert others == ([] if "raise" in handler else ["from", "large"])


@pytest.mark.parametrize("line", [b'R{"loss": 0.', b"L[1]", b"", b'{"op": "checkpoint"}', b'{"op": "reserve"}'])
def test_a_message_that_makes_no_sense_fails_its_job_and_leaves_the_feed_readable(cluster, line):
    source = f"""
        from fleet.train import link
        train.report({{"odd": [float("nan"), "\\udc80", 10**400]}})
        link.connect().send({line!r} + b"\\n")
        signal.pause()
    """
    job = start(source)
    assert job.wait(20) == "failed"
    assert job.status()["error"]["type"] == "BadMessage"
    assert [row["odd"][1:] for row in reported(job)] == [["\udc80", 10**400]]


def test_output_while_starting_does_not_arm_the_hang_timeout(cluster):
    source = """
        for _ in range(12):
            print("loading"), time.sleep(0.3)
        train.report({})
        time.sleep(3)
    """
    run(source, hang_timeout_s=1)


def test_a_program_whose_steps_cannot_be_seen_has_hung_only_once_it_is_idle_as_well_as_silent():
    from workers.attempt.hang_detection import HangDetector

    used = types.SimpleNamespace(cpu_s=0.0)
    pace = HangDetector(20, 10, lambda: used.cpu_s)
    assert not any(pace.sample(1, 0, reads, None) for reads in range(1, 9))
    for _ in range(100):
        used.cpu_s += 1
        assert pace.sample(1, 0, 8, None) is None
    assert [pace.sample(1, 0, 8, None) for _ in range(10)][-1] == "hung"


def test_the_death_of_the_rendezvous_store_restarts_the_attempt_for_free(cluster):
    job = start("signal.pause() if ATTEMPT == 1 else None", workers=2)
    ranks = pids(job)
    (store,) = [
        child
        for child in psutil.Process(ranks[0]).parent().children()
        if any(each.status == psutil.CONN_LISTEN for each in child.net_connections())
    ]
    store.kill()
    assert job.wait(30) == "succeeded"
    assert job.status()["failures"] == 0
    assert "rendezvous store was killed by signal 9" in log_of(job)


def test_ranks_are_what_the_kernel_kills_first_when_memory_runs_out(cluster):
    assert "score 1000" in log_of(run("print('score', Path('/proc/self/oom_score_adj').read_text())"))


def test_the_largest_rank_is_ended_before_the_kernel_would_end_the_whole_container(tmp_path):
    """A folder stands in for the container's cgroup."""
    from workers.node.fork_servers import Child
    from workers.node.memory_guard import MemoryGuard

    def use(anonymous):
        (tmp_path / "memory.stat").write_text(f"anon {anonymous}\nfile {1000 - anonymous}\nshmem 10\n")

    async def rank(mebibytes, failures):
        code = f"import sys; held = b'x' * ({mebibytes} << 20); print(flush=True); sys.stdin.read()"
        process = await asyncio.create_subprocess_exec("python", "-c", code, stdin=-1, stdout=-1)
        await process.stdout.readline()
        child = Child(process.pid, asyncio.ensure_future(process.wait()))
        kill = lambda: (use(500), process.kill())  # noqa: E731
        return types.SimpleNamespace(child=child, running=True, fail=failures.append, kill=kill)

    async def scenario():
        spared, ended = [], []
        runs = [await rank(1, spared), await rank(40, ended)]
        guard = MemoryGuard(lambda: runs, tmp_path)
        assert not guard.needed
        (tmp_path / "memory.oom.group").write_text("1\n")
        (tmp_path / "memory.max").write_text("1000\n")
        use(900)
        assert guard.needed
        guarding = asyncio.create_task(guard.run())
        await asyncio.sleep(0.3)
        assert not ended
        use(950)
        assert await runs[1].child.exited == -signal.SIGKILL
        guarding.cancel()
        runs[0].kill()
        await runs[0].child.exited
        assert (spared, [(each.kind, each.type) for each in ended]) == ([], [("process", "OutOfMemory")])

    asyncio.run(scenario())


def test_a_job_whose_uploads_are_stuck_leaves_other_jobs_their_share_of_staging():
    from workers.checkpoints.staging import StagingBudget

    async def admits(budget, job_id, size, uploading=1):
        taking = asyncio.create_task(budget.take(job_id, size, lambda: uploading))
        await asyncio.sleep(0)
        return not taking.cancel()

    async def scenario():
        budget = StagingBudget(100)
        assert [await admits(budget, "stuck", 25) for _ in range(5)] == [True] * 4 + [False]
        assert [await admits(budget, "other", 25) for _ in range(3)] == [True] * 2 + [False]
        assert await admits(budget, "other", 1000, uploading=0)

    asyncio.run(scenario())


def test_a_stuck_download_of_one_sweeps_code_holds_up_no_other_sweeps(tmp_path):
    from workers.environments.code_cache import CodeCache

    trees, began, freed, done = CodeCache(tmp_path), threading.Event(), threading.Event(), threading.Event()
    threading.Thread(target=trees.acquire, args=["stuck", lambda _: (began.set(), freed.wait())]).start()
    began.wait()
    threading.Thread(target=trees.acquire, args=["other", lambda _: done.set()]).start()
    try:
        assert done.wait(20)
    finally:
        freed.set()
