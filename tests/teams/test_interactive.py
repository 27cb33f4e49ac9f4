"""`fleet exec`, `shell` and `forward`: through a server, with a Redis login, and on the local fleet."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pexpect
import psutil
import pytest
import redis
import urllib3
import websocket

import fleet
from fleet.client import connection
from fleet.model import features, limits
from fleet.model.errors import NotAllowedError
from fleet.model.resources import CPU, UNIT
from fleet.store.redis import keys, tunnels
from tests.harness import Gate, cli, gone, log_of, script, start, until
from tests.harness.cluster import FLEET
from tests.harness.processes import free_port

ESCAPING = "setsid sleep 1000 & echo $! $$; exec sleep 1000"
"""Prints the pids of two processes, one of which has left the command's session."""


@contextlib.contextmanager
def running(*arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*FLEET, *map(str, arguments)], **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def on_terminal(*arguments):
    variables = {**os.environ, "TERM": "vt100"}
    terminal = pexpect.spawn(FLEET[0], [*FLEET[1:], *arguments], env=variables, dimensions=(30, 100), timeout=90)
    with contextlib.closing(terminal):
        yield terminal


def numbers(process):
    line = process.stdout.readline()
    assert line, process.stderr.read()
    return [int(word) for word in re.findall(rb"\d+", line)]


def tunnel_keys(cluster, part="*"):
    return cluster.redis.client.keys(keys.tunnel("*", part))


@pytest.fixture
def team(team):
    """The keys of an earlier test's killed client may have yet to expire."""
    for key in tunnel_keys(team.cluster):
        team.cluster.redis.client.delete(key)
    return team


def test_exec_runs_beside_the_rank_and_keeps_its_three_streams_apart(team):
    source = "Path(f'mine{RANK}').write_text(sys.executable); print('ready'); wait_for('end')"
    job = start(source, workers=2, placement="STRICT_SPREAD", env={"COLOUR": "red"})
    until(lambda: log_of(job).count("ready") == 2)
    code = (
        "import os, sys, fleet.train; fleet.train.report({'x': 1}); e = os.environ; "
        "print(e['RANK'], e['COLOUR'], open('mine1').read() == sys.executable, 'canary' in str(e), file=sys.stderr); "
        "sys.stdout.buffer.write(sys.stdin.buffer.read()[::-1]); sys.exit(7)"
    )
    data = os.urandom(6 * limits.MIB)
    with running("exec", job.id, "--rank", 1, "--", "python", "-c", code) as process:
        output, errors = process.communicate(data)
    assert (process.returncode, errors.splitlines()[-1], output.endswith(data[::-1])) == (7, b"1 red True False", True)
    assert "cannot run absent" in cli("exec", job.id, "--", "absent", code=127, input="").stderr
    left = cli("exec", job.id, "--", "sh", "-c", "setsid sleep 1000 & echo $!; kill -9 0", code=137, input="")
    assert gone(int(left.stdout))
    assert "has no rank 2" in cli("exec", job.id, "--rank", 2, "--", "true", code=2).stderr
    assert "credential" in cli("exec", job.id, "--", "curl", "http://ada:hunter2@localhost", code=2).stderr
    until(lambda: not tunnel_keys(team.cluster))

    Gate.open("end")
    assert (job.wait(100), job.metrics()) == ("succeeded", [])
    assert "ada entered rank 1 with `fleet exec`" in log_of(job)
    assert "is not running (succeeded)" in cli("exec", job.id, "--", "true", code=1).stderr


def test_only_the_owner_or_an_admin_enters_and_the_audit_log_lacks_what_was_typed(team):
    job, backend = start("wait_for('end')"), connection.current()
    inner = cli("exec", job.id, "--", "fleet", "exec", job.id, "--", "true", code=1, input="")
    assert "a job may not enter a job" in inner.stderr
    backend.open_exec(job.id, "known", 0, "cat")

    team.become("grace")
    assert "belongs to ada" in cli("shell", job.id, code=1, input="").stderr
    own = start("")
    with pytest.raises(NotAllowedError):
        connection.current().read_tunnel(job.id, "known", 0, 0)
    assert connection.current().read_tunnel(own.id, "known", 0, 0).ended
    assert backend.read_tunnel(job.id, "known", 0, 0).ended is None
    backend.close_tunnel(job.id, "known")

    team.become("root")
    assert cli("shell", job.id, input="echo typed; exit 3", code=3).stdout == "typed\n"
    assert [(each["user"], each["action"], bool(each["error"])) for each in backend.audit(9, subject=job.id)][::-1] == [
        ("ada", "submit", False),
        ("ada", f"exec in rank 0: fleet exec {job.id} -- true", False),
        ("ada", "exec in rank 0: cat", False),
        ("grace", "shell in rank 0", False),
        ("grace", "shell in rank 0", True),
        ("root", "shell in rank 0", False),
    ]


def test_a_shell_has_a_terminal_that_is_resized_and_interrupted(team):
    job = start("wait_for('end')", env={"HOME": "/nonexistent"})
    with on_terminal("shell", job.id) as terminal:
        terminal.sendline(
            "echo $TERM $(stty size); until [ \"$(stty size)\" = '40 120' ]; do sleep .05; done; echo $?!"
        )
        terminal.expect_exact("vt100 30 100")
        terminal.setwinsize(40, 120)
        terminal.expect_exact("0!")
        terminal.sendline("sh -c 'echo $((6 * 7))!; exec sleep 1000'")
        terminal.expect_exact("42!")
        terminal.sendintr()
        terminal.sendline("exit $?")
        terminal.expect(pexpect.EOF)
        assert (terminal.getecho(), terminal.wait()) == (True, 130)
    assert job.status()["state"] == "running"


def test_nothing_is_left_after_ctrl_c_a_vanished_client_or_the_ranks_end(team):
    job, client = start("wait_for('end')"), team.cluster.redis.client

    def is_clean(pids):
        return all(map(gone, pids)) and not tunnel_keys(team.cluster)

    with running("exec", job.id, "--", "sh", "-c", ESCAPING) as process:
        pids = numbers(process)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    until(lambda: is_clean(pids))

    with running("exec", job.id, "--", "sh", "-c", ESCAPING) as process:
        pids = numbers(process)
    (state,) = tunnel_keys(team.cluster, "state")
    assert all(client.ttl(key) > 0 for key in tunnel_keys(team.cluster))
    aging = "if redis.call('EXISTS', KEYS[1]) == 1 then redis.call('HSET', KEYS[1], 'client heard', 0) end"
    until(lambda: client.eval(aging, 1, state) or is_clean(pids))

    with running("exec", job.id, "--", "sh", "-c", ESCAPING) as process:
        pids = numbers(process)
        Gate.open("end")
        assert (process.wait(), job.wait(100)) == (1, "succeeded")
        assert b"the rank has ended" in process.stderr.read()
    until(lambda: is_clean(pids))


def test_redis_holds_little_whatever_is_unread_and_a_repeated_write_counts_once(team):
    job, backend, client = start("wait_for('end')"), connection.current(), team.cluster.redis.client
    with running("exec", job.id, "--", "sh", "-c", "echo $$; exec yes") as process:
        writer = psutil.Process(*numbers(process))
        process.stdout.read(8 * limits.MIB)
        (down,) = tunnel_keys(team.cluster, "down")
        until(lambda: not client.xlen(down) and writer.status() == psutil.STATUS_SLEEPING)
        assert writer.io_counters().write_chars < 8 * limits.MIB + 2 * limits.TUNNEL_WINDOW_BYTES
        process.stdout.close()
        assert process.wait() == 128 + signal.SIGPIPE
    until(lambda: not tunnel_keys(team.cluster))

    # The test plays a node that has accepted a tunnel, and reads it late.
    backend.open_exec(job.id, "t", 0, "cat")
    node = tunnels.End(client, tunnels.name_of(job.id, "t"), "node")
    assert node.accept(team.cluster.nodes()[job.status()["attempts"][0]["ranks"][0]["node"]]["info"]["incarnation"])
    full = limits.TUNNEL_CHUNKS
    taken = [backend.write_tunnel(job.id, "t", at, bytes([at])) for at in sorted([*range(full + 1)] * 2)]
    assert taken == [True] * 2 * full + [False] * 2
    assert node.receive(0, 0).data == node.receive(0, 0).data == bytes(range(full))
    assert node.receive(full, 0).data == b""
    assert backend.write_tunnel(job.id, "t", full, b"more")
    backend.write_tunnel(job.id, "t", 1000, b"after a gap")
    assert "Redis lost it" in backend.read_tunnel(job.id, "t", 0, 0).ended
    assert not tunnel_keys(team.cluster)


def test_redis_users_who_cannot_submit_can_neither_read_nor_write_a_tunnel(team):
    server, state, stream = team.cluster.redis, keys.tunnel("0" * 32, "state"), keys.tunnel("0" * 32, "up")
    calls = [
        *(("HGET", state, "request"), ("HSET", state, "request", "{}"), ("DEL", state), ("SET", state, "")),
        *(("XREAD", "STREAMS", stream, 0), ("XRANGE", stream, "-", "+"), ("XADD", stream, "*", "data", "")),
        *(("DUMP", stream), ("RPUSH", keys.orders_changed("0"), "")),
    ]
    for user in ("viewer", "app", "flower", "driver"):
        with server.client_of(user) as client:
            assert client.hlen(keys.NODES) == 2
            for call in calls:
                with pytest.raises(redis.exceptions.NoPermissionError):
                    client.execute_command(*call)
    server.client.acl_log_reset()


def test_forward_carries_many_connections_and_a_stuck_one_holds_up_no_other(team):
    job = start("""
        import socketserver
        class Echo(socketserver.BaseRequestHandler):
            def handle(self):
                while data := self.request.recv(65536):
                    self.request.sendall(data)
                self.request.sendall(b"bye")
        socketserver.TCPServer.request_queue_size = 128
        server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Echo)
        print("port", server.server_address[1])
        server.serve_forever()
    """)
    port = until(lambda: re.search(r"port (\d+)", log_of(job)))[1]
    with running("forward", job.id, port) as process, contextlib.ExitStack() as stack:
        address = "127.0.0.1", numbers(process)[-1]
        assert [each.laddr for each in psutil.Process(process.pid).net_connections() if not each.raddr] == [address]
        stuck, *peers = [stack.enter_context(socket.create_connection(address, 90)) for _ in range(41)]
        flooding = stack.enter_context(ThreadPoolExecutor()).submit(stuck.sendall, bytes(64 * limits.MIB))
        stack.callback(stuck.shutdown, socket.SHUT_RDWR)
        sent = [os.urandom(50_000) for _ in peers]
        for peer, data in zip(peers, sent, strict=True):
            peer.sendall(data)
            peer.shutdown(socket.SHUT_WR)
        assert [peer.makefile("rb").read() for peer in peers] == [data + b"bye" for data in sent]
        assert not flooding.done()
    assert "forwarded to itself" in cli("forward", job.id, port, "--local-port", port, code=2).stderr

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with running("forward", job.id, deaf.getsockname()[1]) as process:
            with socket.create_connection(("127.0.0.1", numbers(process)[-1]), 90) as peer:
                assert peer.recv(1) == b""
            assert b"Connection refused" in process.stderr.readline()
            process.send_signal(signal.SIGINT)
            assert process.wait() == 130


def test_jupyter_runs_a_cell_in_a_reserved_shell_which_ends_when_it_is_left(team, tmp_path):
    port, token = free_port(), os.urandom(8).hex()
    script("ANSWER = 42", "mine.py")
    with running("shell", "--name", tmp_path.name, "--cpus-per-worker", 2, "--env", f"HOME={tmp_path}") as shell:
        options = f"--allow-root --ip 127.0.0.1 --port {port} --ServerApp.port_retries=0"
        shell.stdin.write(f"JUPYTER_TOKEN={token} jupyter server {options} &\n".encode())
        shell.stdin.flush()
        assert any(b"is running at" in line for line in shell.stderr)
        job = fleet.get_job(tmp_path.name)
        assert [node["used"] for node in team.cluster.nodes().values() if node["used"]] == [{CPU: 2 * UNIT}]
        with running("forward", job.id, port) as forward:
            url, headers = forward.stdout.readline().decode().strip(), {"Authorization": f"token {token}"}
            kernel = urllib3.request("POST", f"{url}/api/kernels", headers=headers, timeout=90).json()["id"]
            address = f"{url.replace('http', 'ws')}/api/kernels/{kernel}/channels"
            with contextlib.closing(websocket.create_connection(address, header=headers, timeout=90)) as channel:
                code = "import os, mine; open('kept', 'w').close(); print(os.environ['FLEET_JOB_ID'], mine.ANSWER)"
                header = {"msg_id": "1", "msg_type": "execute_request", "session": "s", "version": "5.3"}
                cell = {"header": header, "parent_header": {}, "metadata": {}, "channel": "shell"}
                channel.send(json.dumps({**cell, "content": {"code": code, "silent": False}}))
                printed = ""
                while not printed.endswith("\n"):
                    printed += json.loads(channel.recv())["content"].get("text", "")
                assert printed == f"{job.id} 42\n"
            shell.communicate(b"exit 5\n")
            assert (shell.returncode, forward.wait(), job.status()["state"]) == (5, 1, "cancelled")
    job.download("got")
    assert Path("got/outputs/kept").exists()


def test_a_reserved_shell_outlasts_silent_work_and_ends_when_idle(team, tmp_path):
    with on_terminal("shell", "--idle", "3s", "--name", "busy", "--env", "HOME=/nonexistent") as busy:
        busy.sendline(f"sh -c 'echo $((6 * 7))!; until [ -e {tmp_path}/done ]; do sleep .05; done'")
        busy.expect_exact("42!")
        with running("shell", "--idle", "4s", "--name", "abandoned") as abandoned:
            abandoned.stdin.write(b"echo 1\n")
            abandoned.stdin.flush()
            numbers(abandoned)
        assert fleet.get_job("abandoned").wait(100) == "succeeded"
        assert fleet.get_job("busy").status()["state"] == "running"
        (tmp_path / "done").touch()
        busy.expect_exact("since it was idle for 3s")
    assert "takes only --rank" in cli("shell", "busy", "--gpus-per-worker", 1, code=2).stderr


def test_a_shell_gets_a_free_gpu_an_older_worker_is_refused_and_a_lost_node_ends_the_tunnel(new_cluster):
    cluster = new_cluster(FLEET_NODE_TIMEOUT_S=3)
    cluster.add_worker("a", "--gpus", 2)
    cluster.start()
    job, client = start("wait_for('end')", gpus_per_worker=1), cluster.redis.client
    show = {"input": "echo $CUDA_VISIBLE_DEVICES"}
    assert [cli("shell", *each, **show).stdout for each in ([job.id], ["--gpus-per-worker", 1])] == ["0\n", "1\n"]
    with running("exec", job.id, "--", "sh", "-c", ESCAPING) as process:
        pids, node = numbers(process), cluster.nodes()["a"]
        node["info"]["features"].remove(features.TUNNELS)
        client.hset(keys.NODES, "a", json.dumps(node))
        assert "node a needs an upgrade" in cli("exec", job.id, "--", "true", code=1).stderr
        cluster.workers["a"].kill()
        assert (process.wait(), b"the rank's node is gone" in process.stderr.read()) == (1, True)
    until(lambda: all(map(gone, pids)) and not tunnel_keys(cluster))


def test_a_shell_on_the_local_fleet_runs_files_as_they_are_now():
    script("print('as submitted')")
    done = cli("shell", input="echo \"print('edited')\" > train.py; python train.py; pwd")
    assert done.stdout == f"edited\n{Path.cwd()}\n"
