"""A function's rank is an ordinary Python process, though it never ran the script that defines the function."""

import io
import json
import logging
import subprocess
import sys
from pathlib import Path

import fleet
from fleet.train import log_setup
from fleet.train.torch import load_state

SCRIPT = """
import dataclasses, enum, functools, io, json, logging, multiprocessing, pickle, sys
import torch
from fleet import train
from fleet.train.torch import TorchTrainer, load_state, save_state

logging.basicConfig(level=logging.INFO, format="root %(levelname)s %(message)s")
logging.getLogger("chatty").setLevel(logging.ERROR)
audit = logging.getLogger("audit")
audit.addHandler(logging.FileHandler("audit.log"))
audit.propagate = False

class Net(torch.nn.Linear):
    @dataclasses.dataclass
    class Options:
        width: int

@dataclasses.dataclass
class Options:
    depth: int

class Phase(enum.Enum):
    WARM_UP, DECAY = range(2)

def negated(function):
    @functools.wraps(function)
    def wrapper(*arguments):
        return -function(*arguments)
    return wrapper

@negated
def square(number):
    return number * number

OFFSET = None

def set_offset(value):
    global OFFSET
    OFFSET = value

def shifted(options):
    return pickle.loads(pickle.dumps(Options(square(options.depth) + OFFSET)))

def loop(config):
    if saved := load_state():
        return saved["phase"] is Phase.DECAY
    logging.info("from rank %d", torch.distributed.get_rank())
    logging.getLogger("chatty").warning("unwanted")
    audit.info("audited")
    gathered = [None, None]
    torch.distributed.all_gather_object(gathered, config["options"])
    assert gathered == [Options(3)] * 2
    for value in (Net.Options(2), Phase.DECAY, square):
        assert pickle.loads(pickle.dumps(value)) == value
    save_state({}, phase=Phase.DECAY)
    if torch.distributed.get_rank() == 0:
        for method in ("fork", "forkserver", "spawn"):
            with multiprocessing.get_context(method).Pool(1, set_offset, [10]) as pool:
                assert pool.map_async(shifted, [Options(1), Options(2)], 1).get(100) == [Options(9), Options(6)], method
        torch.save([Net(1, 1), Net.Options(2)], file := io.BytesIO())
        return file.getvalue()

def trainer(**options):
    quiet = train.RunConfig(verbose=0)
    return TorchTrainer(loop, train_loop_config={"options": Options(3)}, run_config=quiet, **options)

job = trainer(scaling_config=train.ScalingConfig(2)).submit()
result = job.result(200)
model, options = torch.load(io.BytesIO(result.return_value), weights_only=False)
assert (type(model), options) == (Net, Net.Options(2))
assert trainer(resume_from_checkpoint=result.checkpoint).fit().return_value is True
print(json.dumps([job.id, result.checkpoint.path]))
"""


def test_the_scripts_own_definitions_pickle_and_reach_any_child_and_its_logging_applies(cluster):
    Path("script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    job_id, checkpoint = json.loads(done.stdout.splitlines()[-1])
    log = "\n".join(fleet.get_job(job_id).logs())
    assert [log.count(text) for text in ("root INFO from rank 0", "root INFO from rank 1")] == [1, 1]
    assert [text for text in ("unwanted", "audited") if text in log] == []
    assert Path("audit.log").read_text() == "audited\n" * 2
    assert load_state(checkpoint, restore_rng=False)["phase"].name == "DECAY"


def test_a_handler_that_a_node_cannot_have_writes_to_the_jobs_log(tmp_path, capsys):
    class Remote(logging.Handler):
        def emit(self, record):
            raise AssertionError("it stays in the submitting process")

    logger, folder = logging.getLogger("carried"), tmp_path / "only here"
    folder.mkdir()
    logger.handlers = [logging.FileHandler(folder / "log", delay=True), Remote()]
    for number, handler in enumerate(logger.handlers):
        handler.setFormatter(logging.Formatter(f"{number} %(message)s"))
    carried = log_setup.dumps()
    folder.rmdir()
    logger.handlers = []
    try:
        log_setup.apply(io.BytesIO(carried))
        logger.error("kept")
    finally:
        logger.handlers = []
    assert capsys.readouterr().err == "0 kept\n1 kept\n"
