"""`DeepSpeedTrial`: a Trial whose models are DeepSpeed's engines. Its loop runs on the Core API."""

from fleet.compat.determined.pytorch.deepspeed.context import (
    DeepSpeedTrialContext,
    ModelParallelUnit,
    make_data_parallel_mpu,
    make_deepspeed_mpu,
    overwrite_deepspeed_config,
)
from fleet.compat.determined.pytorch.deepspeed.trainer import Trainer, init
from fleet.compat.determined.pytorch.deepspeed.trial import DeepSpeedTrial

__all__ = [
    "DeepSpeedTrial",
    "DeepSpeedTrialContext",
    "ModelParallelUnit",
    "Trainer",
    "init",
    "make_data_parallel_mpu",
    "make_deepspeed_mpu",
    "overwrite_deepspeed_config",
]
