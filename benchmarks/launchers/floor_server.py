"""The other end of floor.py. For each line of its input, it forks the ranks, and again if one fails."""

import gc
import json
import os
import runpy
import signal
import socket
import sys
import traceback

import torch._dynamo  # noqa: F401
import torch.distributed as dist

from fleet.system import processes


def become_rank(rank: int, size: int, listener: socket.socket, command: list[str]) -> None:
    processes.signal_on_parent_death(signal.SIGKILL)
    os.dup2(2, 1)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    # The port already listens, so no rank backs off from dialling it too soon.
    hosting = {"is_master": True, "master_listen_fd": listener.fileno()} if rank == 0 else {}
    store = dist.TCPStore(*listener.getsockname(), wait_for_workers=False, **hosting)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    sys.argv = command
    sys.path.insert(0, os.path.dirname(command[0]))
    runpy.run_path(command[0], run_name="__main__")
    dist.barrier()


def succeeds(size: int, command: list[str]) -> bool:
    alive = set()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for rank in range(size):
            if (pid := os.fork()) == 0:
                try:
                    become_rank(rank, size, listener, command)
                except BaseException as error:
                    if "by peer" not in str(error):
                        traceback.print_exc()
                    os._exit(1)
                os._exit(0)
            alive.add(pid)
    while alive:
        pid, status = os.wait()
        alive.discard(pid)
        if status:
            for pid in alive:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            return False
    return True


def main() -> None:
    gc.freeze()
    for command, max_failures in map(json.loads, sys.stdin):
        done = any(succeeds(int(sys.argv[1]), command) for _ in range(max_failures + 1))
        print("succeeded" if done else "failed", flush=True)


if __name__ == "__main__":
    main()
