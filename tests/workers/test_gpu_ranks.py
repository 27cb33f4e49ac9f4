"""What differs for ranks on GPUs, as far as stand-ins can show it. tests/gpu has the same on real cards."""

import pytest
import torch

from fleet import train
from fleet.system import interpreter
from tests.harness import log_of, reported, run, script
from tests.harness.stand_in_gpus import cuda_driver


@pytest.mark.parametrize(("call", "forked"), [("", True), (".cuInit(0)", False)])
def test_ranks_are_forked_after_a_preload_loads_the_driver_but_not_after_it_initialises_it(
    new_cluster, tmp_path, call, forked
):
    new_cluster().start("a")
    script(f"import ctypes; ctypes.CDLL({str(cuda_driver(tmp_path))!r}){call}", tmp_path / "site/quantiser.py")
    source = "train.report({'forked': 'quantiser' in sys.modules})"
    job = run(source, preload=["quantiser"], env={"PYTHONPATH": str(tmp_path / "site")})
    assert reported(job) == [{"forked": forked}]
    assert ("a preloaded module has initialised CUDA" in log_of(job)) != forked


def test_the_compilers_variables_need_a_fresh_start_except_those_that_compiling_sets():
    read_early = [
        "AOT_INDUCTOR_DEBUG_COMPILE",
        "CUTLASS_EPILOGUE_FUSION",
        "CXX",
        "INDUCTOR_PROVENANCE",
        "TRITON_INTERPRET",
    ]
    read_late = ["CXXFLAGS", "TRITON_CACHE_DIR", "TRITON_PTXAS_PATH"]
    assert interpreter.changed_startup_variables({}, dict.fromkeys(read_early + read_late, "1")) == read_early


@pytest.mark.parametrize("raises", [False, True])
def test_tensors_from_a_gpu_that_the_client_lacks_open_on_its_cpu(cluster, raises):
    def loop():
        torch.serialization.register_package(0, lambda storage: "cuda:99", lambda storage, location: None)
        value = {"loss": torch.tensor([1.5], dtype=torch.bfloat16), "model": torch.nn.Linear(2, 1)}
        if raises:
            raise ValueError(value)
        return value

    result = train.DataParallelTrainer(loop).submit().result(100, raise_on_error=False)
    value = result.error.worker_failures[0].args[0] if raises else result.return_value
    assert (value["loss"].tolist(), value["loss"].dtype) == ([1.5], torch.bfloat16)
    assert value["model"](torch.ones(2)).device.type == "cpu"


def test_a_gpu_rank_that_reserves_no_cpus_has_threads_for_its_share_of_them(new_cluster):
    own = new_cluster()
    own.add_coordinator()
    own.add_worker("a", "--cpus", 9, "--gpus", 2)
    own.ready()

    def threads(**options):
        source = "import torch; train.report({'both': [os.getenv('OMP_NUM_THREADS'), torch.get_num_threads()]})"
        variable, in_torch = reported(run(source, **options))[0]["both"]
        assert int(variable) == in_torch
        return in_torch

    assert [threads(cpus_per_worker=0, gpus_per_worker=gpus) for gpus in (0, 0.1, 0.5, 1, 2)] == [1, 1, 2, 4, 9]
    assert threads(gpus_per_worker=1) == 1
    assert threads(cpus_per_worker=0, gpus_per_worker=1, env={"OMP_NUM_THREADS": "3"}) == 3
