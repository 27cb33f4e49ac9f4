"""The `DET_*` variables, which the ranks of a job that was made from an experiment file start with."""

import json
from pathlib import Path

from fleet.launch import determined_ids, info
from fleet.model import params
from workers.attempt.context import AttemptContext


def for_rank(ctx: AttemptContext, variables: dict[str, str], offered: Path | None) -> dict[str, str]:
    """`offered` is the folder of the checkpoint that the rank is to start from."""
    if info.CONFIG_VARIABLE not in ctx.spec.env or "RANK" not in variables or ctx.spec.sweep:
        return {}
    experiment = info.from_variables(variables)
    label = determined_ids.Label.read(offered, experiment.trial_id) if offered else None
    is_own = ctx.plan.attempt.resume_from is not None or (ctx.spec.trial and ctx.spec.trial.borrowed)
    values = {
        "DET_TASK_TYPE": "TRIAL",
        "DET_TASK_ID": ctx.job_id,
        "DET_ALLOCATION_ID": f"{ctx.job_id}.{ctx.number}",
        "DET_AGENT_ID": ctx.node.name,
        "DET_EXPERIMENT_ID": determined_ids.number(determined_ids.experiment_of(variables)),
        "DET_TRIAL_ID": determined_ids.number(experiment.trial_id),
        "DET_TRIAL_RUN_ID": ctx.number,
        "DET_TRIAL_SEED": experiment.trial_seed,
        "DET_HPARAMS": variables.get(params.VARIABLE, "{}"),
        "DET_EXPERIMENT_CONFIG": variables[info.CONFIG_VARIABLE],
        "DET_LATEST_CHECKPOINT": label.uuid if label else "",
        "DET_STEPS_COMPLETED": label.steps_completed if label and is_own else 0,
        "DET_CHIEF_IP": variables["MASTER_ADDR"],
        "DET_SLOT_IDS": json.dumps(list(range(len(ctx.trainers)))),
    }
    return {name: str(value) for name, value in values.items()}
