"""Two other ways to replace a rank while its peer lives: torchft, and the least that torch itself needs.

Both get the best start that there is. This process has imported torch, and forks a replacement as soon as a rank dies.
"""

import gc
import os
import signal
import socket
import sys
import time
import traceback
import types
from collections.abc import Callable
from datetime import timedelta

import common
import torch
import torch._dynamo
import torch.distributed as dist
from common import CONFIG, note, should_stop
from learner import Learner

from fleet.system import processes

SIZE, ROWS = int(os.environ["WORLD_SIZE"]), CONFIG.get("rows", 1024)
_groups = []
"""Gloo's destructor can deadlock."""

if CONFIG["side"] == "torchft":
    # Its telemetry, which is off by default, imports a name that OpenTelemetry no longer has.
    sys.modules["torchft.otel"] = types.SimpleNamespace(setup_logger=lambda _: None)
    import torchft
    from torchft._torchft import LighthouseServer
    from torchft.checkpointing.pg_transport import PGTransport


def is_stopping() -> bool:
    dist.broadcast(stopping := torch.tensor([should_stop()], dtype=torch.uint8), 0)
    return bool(stopping)


def bare(rank: int, generation: int, port: int) -> None:
    """A new group, the weights broadcast, and the step run again. It keeps no random streams, and undoes nothing."""
    store, step = dist.TCPStore("127.0.0.1", port), 0

    def form() -> None:
        dist.init_process_group("gloo", store=dist.PrefixStore(str(generation), store), rank=rank, world_size=SIZE)
        _groups.append(dist.group.WORLD)

    def share(source: int) -> int:
        dist.broadcast(finished := torch.tensor(step), source)
        for parameter in learner.network.parameters():
            dist.broadcast(parameter.detach(), source)
        return int(finished)

    form()
    options = {"init_sync": False, "find_unused_parameters": True}
    learner = Learner(ROWS, lambda network: torch.nn.parallel.DistributedDataParallel(network, **options))
    step = share(1 - rank) if generation else 0
    note("started", pid=os.getpid())
    while True:
        began = time.monotonic()
        try:
            learner.step(step + 1)
            step += 1
            stopping = is_stopping()
        except RuntimeError:
            generation += 1
            dist.destroy_process_group()
            form()
            learner.model._update_process_group(dist.group.WORLD)
            share(rank)
            continue
        if rank == 0:
            note("step", step=step, began=began)
        if stopping:
            return


def with_torchft(rank: int, _generation: int, port: int) -> None:
    """Each rank is a replica group. The survivor goes on alone, so the batches that it lacks are lost."""
    store, group = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False), torchft.ProcessGroupGloo()
    manager = torchft.Manager(
        group,
        load_state_dict=lambda state: learner.network.load_state_dict(state),
        state_dict=lambda: learner.network.state_dict(),
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        lighthouse_addr=f"http://127.0.0.1:{port}",
        replica_id=str(rank),
        hostname="127.0.0.1",
        checkpoint_transport=PGTransport(group, timedelta(seconds=60), torch.device("cpu")),
    )
    learner = Learner(ROWS, lambda network: network)

    class Averaging(torchft.Optimizer):
        """In torchft's own DDP, an assertion ends the survivor when its peer dies in an all-reduce."""

        def step(self) -> None:
            gradients = [parameter.grad for parameter in learner.network.parameters()]
            manager.allreduce(flat := torch.cat([each.flatten() for each in gradients])).wait()
            for gradient, mean in zip(gradients, flat.split([each.numel() for each in gradients]), strict=True):
                gradient.copy_(mean.view_as(gradient))
            super().step()

    learner.optimizer = Averaging(manager, learner.optimizer)
    note("started", pid=os.getpid())
    while not should_stop():
        began, before = time.monotonic(), manager.current_step()
        learner.step(before + 1)
        if (step := manager.current_step()) > before and manager.is_participating():
            note("step", step=step, began=began, ranks=manager.num_participants())


def fork(work: Callable[[], None]) -> int:
    if pid := os.fork():
        return pid
    processes.signal_on_parent_death(signal.SIGKILL)
    try:
        work()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def serve(listener: socket.socket, port: int) -> None:
    if CONFIG["side"] == "torchft":
        # By default it waits 5 s for a dead replica's heartbeat, and 60 s for stragglers.
        _groups.append(LighthouseServer(f"127.0.0.1:{port}", 1, 100, 10, heartbeat_timeout_ms=300))
    else:
        hosting = {"is_master": True, "wait_for_workers": False, "master_listen_fd": listener.fileno()}
        _groups.append(dist.TCPStore("127.0.0.1", port, **hosting))
    time.sleep(3600)


def main() -> None:
    gc.freeze()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        if CONFIG["side"] == "torchft":
            listener.close()
        fork(lambda: serve(listener, port))

    def start(rank: int, generation: int) -> int:
        def work() -> None:
            common.RANK, os.environ["RANK"] = rank, str(rank)
            (with_torchft if CONFIG["side"] == "torchft" else bare)(rank, generation, port)

        return fork(work)

    ranks, failures = {start(rank, 0): rank for rank in range(SIZE)}, 0
    while ranks:
        pid, status = os.wait()
        rank = ranks.pop(pid)
        if status and not should_stop():
            failures += 1
            if failures > int(os.environ["MAX_FAILURES"]):
                raise SystemExit(f"rank {rank} has failed by itself")
            ranks[start(rank, failures)] = rank
        elif CONFIG["side"] == "torchft":  # The other would wait for this one's last step.
            return


if __name__ == "__main__":
    main()
