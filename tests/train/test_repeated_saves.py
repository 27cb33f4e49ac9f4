"""Saves that reuse a plan and the worker's memory store exactly what the rank had, in files that torch can read."""

import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from fleet.client.checkpoint import Checkpoint
from tests.harness import Gate, log_of, run, until

WEIGHTS = """
    import torch
    from fleet.train.torch import load_state, save_state

    def weights(step):
        base = torch.arange(2**19).reshape(512, 1024) % 97 + step
        kinds = [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.bool, torch.complex64]
        made = {f"as_{str(kind)[6:]}": base.to(kind) for kind in kinds}
        made |= {"transposed": base.t(), "sliced": base[3:9, ::2], "scalar": base[1, 1], "empty": base[:0]}
        made |= {"conjugate": (base * 1j).conj(), "expanded": base[0].expand(3, 1024)}
        return made | ({"grown": base[: step + 1]} if step in (3, 4) else {})

    def model(step):
        return torch.nn.ParameterDict({name: torch.nn.Parameter(it, False) for name, it in weights(step).items()})

    def blank():
        return torch.nn.ParameterDict({name: torch.nn.Parameter(it.clone(), False) for name, it in weights(0).items()})
"""


def read_with_torch(checkpoint, tmp_path):
    dcp_to_torch_save(checkpoint.to_directory(tmp_path / "folder"), tmp_path / "whole.pt")
    return torch.load(tmp_path / "whole.pt")


def assert_same(stored, step):
    namespace = {}
    exec("if True:" + WEIGHTS, namespace)
    wanted = {f"model.{name}": tensor for name, tensor in namespace["weights"](step).items()}
    assert stored.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert (stored[name].dtype, stored[name].tolist()) == (tensor.dtype, tensor.tolist()), name


def test_every_save_has_its_own_steps_tensors_although_storage_lags_and_the_rank_dies(new_cluster, s3, proxy, tmp_path):
    fleet, saved = new_cluster(s3.prefix()), Gate.folder() / "saved"
    fleet.add_worker("a", **proxy.env_vars), fleet.start()

    def hold_back(_, path):
        if ".distcp" in path:
            until(saved.exists)

    proxy.rule = hold_back
    source = """
    torch.distributed.init_process_group("gloo")
    for step in range(7):
        save_state({}, checkpoint_upload_mode="SYNC" if step in (3, 4) else "ASYNC", model=model(step))
        if step == 2:
            assert not any(path.stat().st_size for path in Path.cwd().parent.rglob("*.distcp"))
            Path(os.environ["GATES"], "saved").touch()
    torch.distributed.barrier()
    os.kill(os.getpid(), signal.SIGKILL)
    """
    job = run(WEIGHTS + source, "failed", workers=2)
    assert len(job.checkpoints()) == 7, log_of(job)
    for step, checkpoint in enumerate(job.checkpoints()):
        (folder := tmp_path / str(step)).mkdir()
        assert_same(read_with_torch(Checkpoint(checkpoint["path"]), folder), step)


def test_a_rank_can_read_back_its_last_save_even_after_a_later_one_has_failed(cluster):
    source = """
    loaded = blank()
    for mode in ("SYNC", "MEMORY", "ASYNC"):
        save_state({}, checkpoint_upload_mode=mode, model=model(len(mode) + 10))
        try:
            save_state({}, checkpoint_upload_mode=mode, model=model(0), lock=__import__("threading").Lock())
        except TypeError:
            load_state(train.get_checkpoint(), model=loaded)
            train.log({mode: loaded["as_int64"][0, 0].item()})
    """
    logged = [row["metrics"] for row in run(WEIGHTS + source).metrics() if row["kind"] == "log"]
    assert logged == [{"SYNC": 14}, {"MEMORY": 16}, {"ASYNC": 15}]


def test_a_restart_on_the_same_node_takes_its_committed_state_from_memory(new_cluster, s3, proxy):
    fleet, reads = new_cluster(s3.prefix()), []
    fleet.add_worker("a", **proxy.env_vars), fleet.start()
    proxy.rule = lambda method, path: reads.append(path) if method == "GET" and ".distcp" in path else None
    source = """
    if ATTEMPT == 1:
        save_state({}, model=model(7)), sys.exit(1)
    load_state(model=(loaded := blank()))
    train.report({"first": loaded["as_int64"][0, 0].item()})
    """
    assert (run(WEIGHTS + source, max_failures=1).result().metrics, reads) == ({"first": 7}, [])


def test_a_state_is_planned_once_and_not_in_a_group_that_has_only_gpus(cluster):
    source = """
    import torch.distributed as dist
    from fleet.system.torch_internals import collectives, collectives_in
    dist.init_process_group("gloo")
    dist.get_backend_config = lambda *_: "cuda:nccl"
    counts, before = [], collectives_in(dist.group.WORLD)
    for step in (0, 1, 2, 3):
        counts.append(-collectives())
        save_state({}, model=model(step))
        counts[-1] += collectives()
    train.log({"counts": counts, "in the default group": collectives_in(dist.group.WORLD) - before})
    """
    job = run(WEIGHTS + source, workers=2)
    logged = next(row["metrics"] for row in job.metrics() if row["kind"] == "log")
    planned, reused, reused_again, replanned = logged["counts"]
    assert (reused, reused_again, logged["in the default group"]) == (2, 2, 0)
    assert min(planned, replanned) > 2
