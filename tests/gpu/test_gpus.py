"""What only hardware can show. `make test-gpu` runs these, on GPUs that nothing else is using."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import torch

from fleet import train
from fleet.train.torch import TorchTrainer, get_device, load_state, prepare_model, save_state
from tests.harness import Gate, cli, gone, log_of, pids, reported, run, script, start, until

GIB = 2**30

REPORT_DEVICE = """
    forked = "torch" in sys.modules
    import torch
    untouched = not torch.cuda.is_initialized()
    device = torch.device(os.environ["DEVICE"], int(os.environ["LOCAL_RANK"]))
    total = torch.ones(3, device=device).sum().item()
    if device.type == "cuda":
        card = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
    else:
        card = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[device.index]
    train.report({"forked": forked, "untouched": untouched, "total": total, "card": card})
"""


def test_each_forked_rank_computes_on_the_card_that_was_reserved_for_it(cards):
    job = run(REPORT_DEVICE, workers=cards.count, gpus_per_worker=1, env={"DEVICE": cards.device})
    ranks = job.status()["attempts"][0]["ranks"]
    assert sorted(rank["gpus"] for rank in ranks) == [[position] for position in range(cards.count)]
    for rank in ranks:
        card = cards.identity(rank["gpus"][0])
        assert reported(job, rank["rank"]) == [{"forked": True, "untouched": True, "total": 3, "card": card}]


def test_a_job_that_asks_for_no_gpu_sees_none():
    job = run("""
        import torch
        train.report({"count": torch.cuda.device_count(), "visible": os.environ["CUDA_VISIBLE_DEVICES"]})
    """)
    assert reported(job) == [{"count": 0, "visible": ""}]


def test_nccl_starts_in_forked_ranks_and_reduces_over_every_card(cards):
    def loop():
        total = torch.tensor(train.get_context().get_world_rank() + 1.0, device=get_device())
        torch.distributed.all_reduce(total)
        train.report({"backend": str(torch.distributed.get_backend()), "total": total})

    result = TorchTrainer(loop, scaling_config=train.ScalingConfig(cards.count, use_gpu=cards.device == "cuda")).fit()
    assert result.metrics == {"backend": cards.backend, "total": sum(range(cards.count + 1))}


def test_two_fractional_jobs_use_one_card_at_once(cards):
    source = REPORT_DEVICE + "    wait_for('end')"
    jobs = [start(source, gpus_per_worker=0.5, env={"DEVICE": cards.device}) for _ in range(2)]
    first, second = (until(lambda job=job: reported(job))[0] for job in jobs)
    assert first["card"] == second["card"]
    assert [job.status()["state"] for job in jobs] == ["running"] * 2
    Gate.open("end")
    assert [job.wait(60) for job in jobs] == ["succeeded"] * 2


def test_weights_optimizer_and_random_stream_on_the_gpu_resume_exactly_after_a_kill(cards):
    def loop(config):
        import os
        import signal

        torch.manual_seed(train.get_context().get_world_rank())
        layers = torch.nn.Linear(8, 8), torch.nn.Dropout(0.5), torch.nn.Linear(8, 1)
        model = prepare_model(torch.nn.Sequential(*layers))
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        done = load_state(model=model, optimizer=optimizer, step=0)["step"]
        for step in range(done + 1, 7):
            optimizer.zero_grad()
            model(torch.randn(4, 8, device=get_device())).square().mean().backward()
            optimizer.step()
            weights = torch.nn.utils.parameters_to_vector(model.parameters())
            values = {"weights": weights.detach(), "device": weights.device.type, "from": done}
            save_state(values, checkpoint_upload_mode="SYNC", model=model, optimizer=optimizer, step=step)
            if step == config["kill_at"]:
                torch.distributed.barrier()
                os.kill(os.getpid(), signal.SIGKILL)

    def fit(kill_at):
        return TorchTrainer(
            loop,
            train_loop_config={"kill_at": kill_at},
            scaling_config=train.ScalingConfig(min(2, cards.count), use_gpu=cards.device == "cuda"),
            run_config=train.RunConfig(failure_config=train.FailureConfig(max_failures=1)),
        ).fit()

    undisturbed, resumed = fit(None).metrics, fit(3).metrics
    assert undisturbed["device"] == cards.device
    assert resumed == {**undisturbed, "from": 3}


def test_a_cancel_frees_the_cards_memory_even_from_a_child_that_ignores_signals(cards, gpu_cluster):
    def used():
        return cards.used_bytes(gpu_cluster.workers["node"])

    before = used()
    source = f"""
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if os.fork() == 0:
            os.setsid()
        import torch
        held = torch.ones({GIB}, dtype=torch.uint8, device="{cards.device}")
        held[-1].item()  # Waits for the device.
        train.log({{"pid": os.getpid()}})
        wait_for("never")
    """
    job = start(source, gpus_per_worker=1)
    until(lambda: len(reported(job)) == 2, "both processes to hold memory")
    holders = [row["pid"] for row in reported(job)]
    assert pids(job)[0] in holders
    assert used() - before > 1.5 * GIB
    job.cancel()
    assert job.wait(60) == "cancelled"
    until(lambda: all(map(gone, holders)) and used() - before < GIB / 8, "the memory to be free")


def test_ranks_can_use_cuda_after_a_preload_whether_or_not_it_initialised_the_driver(cards, new_cluster, tmp_path):
    own = new_cluster()  # A preload's server outlives its job.
    own.add_coordinator()
    own.add_worker("node", *cards.worker_options)
    own.ready()
    script(cards.preload, tmp_path / "site/quantiser.py")
    # Its forks work only if asking the driver whether it is initialised does not initialise it.
    script("import ctypes; ctypes.CDLL('libcuda.so.1')" if cards.device == "cuda" else "", tmp_path / "site/loader.py")
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    for module, forked in (("quantiser", False), ("loader", True)):
        job = run(REPORT_DEVICE, gpus_per_worker=1, preload=[module], env={"DEVICE": cards.device, "PYTHONPATH": path})
        assert (reported(job)[0]["forked"], reported(job)[0]["total"]) == (forked, 3)
        assert ("a preloaded module has" in log_of(job)) != forked


def test_a_forked_rank_can_compile(cards):
    source = f"""
        import torch
        double = torch.compile(lambda values: (values + values).sum(), backend="{cards.compiler}", fullgraph=True)
        train.report({{"total": double(torch.ones(8, device="{cards.device}")).item()}})
    """
    assert reported(run(source, gpus_per_worker=1)) == [{"total": 16}]


def test_a_rank_can_use_whatever_rdma_devices_the_node_has():
    source = """
        import ctypes, resource
        count = ctypes.c_int()
        if os.environ["HAS_RDMA"]:
            ctypes.CDLL("libibverbs.so.1").ibv_get_device_list(ctypes.byref(count))
        train.report({"found": count.value > 0, "memlock": resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]})
    """
    has_rdma = any(Path("/dev/infiniband").glob("uverbs*"))
    limit = resource.RLIM_INFINITY if has_rdma else resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    job = run(source, gpus_per_worker=1, env={"HAS_RDMA": "1" if has_rdma else ""})
    assert reported(job) == [{"found": has_rdma, "memlock": limit}]


def test_a_gpu_ranks_tensors_open_where_there_is_no_gpu_and_its_threads_are_its_share(cards):
    def loop(config):
        return torch.full((2,), torch.get_num_threads(), device=config["device"])

    scaling = train.ScalingConfig(1, use_gpu=True)
    result = train.DataParallelTrainer(loop, train_loop_config={"device": cards.device}, scaling_config=scaling).fit()
    assert result.return_value.device.type == cards.device
    source = f"from fleet.train import Result; print(Result.from_path({result.path!r}).return_value)"
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.check_output([sys.executable, "-c", source], env=hidden, text=True) == "tensor([2, 2])\n"


def test_the_doctor_gets_right_sums_between_nodes_that_share_this_machines_cards(cards, new_cluster, tmp_path):
    own = new_cluster()
    own.add_coordinator()
    for number, (options, variables) in enumerate(cards.as_nodes(tmp_path / "stand-in")):
        own.add_worker(f"node{number}", *options, **variables)
    own.ready()
    checks = json.loads(cli("doctor", "--gpus", "--json", code=None).stdout)["checks"]
    found = [each for each in checks if each["check"] == "nccl in default"]
    print(*found, sep="\n")
    # Cards that are further apart in one machine can really be slower, so only slowness is forgiven.
    assert all(each["state"] == "ok" or "(slow, at" in each["detail"] for each in found)
    assert not any("on GPU" in each["detail"] or "did not finish" in each["detail"] for each in found)
    assert "got the right sums" in found[-1]["detail"]
    until(own.is_idle)


def test_a_save_copies_into_pinned_memory_needs_none_of_the_cards_and_its_snapshot_survives_a_kill(cards):
    def loop():
        import os
        import signal

        from fleet.train import shared_buffers

        device = get_device()
        model = torch.nn.ParameterList(torch.zeros(2**22, device=device) for _ in range(2 * cards_count))
        first = load_state(model=model, step=0)["step"]
        if first:
            train.report({"resumed at": first, "weights": torch.cat([*model]).unique().tolist()})
            return
        on_gpu = device.type == "cuda"
        before = torch.cuda.max_memory_allocated() if on_gpu else 0
        for step in range(1, 5):
            for weight in model:
                weight.data.fill_(step)
            save_state({}, checkpoint_upload_mode="MEMORY", model=model, step=step)
        assert (torch.cuda.max_memory_allocated() if on_gpu else 0) - before < 2**20
        assert {mapping.is_pinned for mapping in shared_buffers._mappings.values()} == {on_gpu or None}
        for weight in model:
            weight.data.fill_(-1)
        torch.distributed.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    cards_count = cards.count
    result = TorchTrainer(
        loop,
        scaling_config=train.ScalingConfig(cards.count, use_gpu=cards.device == "cuda"),
        run_config=train.RunConfig(failure_config=train.FailureConfig(1)),
    ).fit()
    assert result.metrics == {"resumed at": 4, "weights": [4]}
