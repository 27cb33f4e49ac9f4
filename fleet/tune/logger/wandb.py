"""Logging to Weights & Biases, from a sweep's driver or from a rank."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fleet.model.metrics import by_name
from fleet.tune.experiment import Trial
from fleet.tune.logger import trackers

__all__ = ["WandbLoggerCallback", "setup_wandb"]

_POSITION = "fleet_last_result"
_NOT_LOGGED = ("config", "done", "should_checkpoint", "trial_id")


class WandbLoggerCallback(trackers.TrackerCallback):
    """Makes a run of each trial, whose id is the trial's. Further keywords go to `wandb.init`.

    `excludes` names the metrics and parameters to leave out. With `upload_checkpoints`, the trial's last checkpoint is
    added as an artifact when it ends. The key is not stored with the sweep: it is put in this process's WANDB_API_KEY,
    which only the local fleet's jobs inherit.
    """

    def __init__(
        self,
        project: str | None = None,
        group: str | None = None,
        api_key_file: str | None = None,
        api_key: str | None = None,
        excludes: Sequence[str] | None = None,
        log_config: bool = False,
        upload_checkpoints: bool = False,
        save_checkpoints: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        _wandb()
        _export_key(api_key, api_key_file)
        self.project = project or os.environ.get("WANDB_PROJECT_NAME") or os.environ.get("WANDB_PROJECT")
        self.group = group or os.environ.get("WANDB_GROUP_NAME")
        self.excludes, self.log_config = list(excludes or ()), log_config
        self.upload_checkpoints = upload_checkpoints or save_checkpoints
        # The driver may have neither this process's variables nor its working folder.
        self.kwargs = {"mode": os.environ.get("WANDB_MODE"), **kwargs}
        if self.kwargs.get("dir"):
            self.kwargs["dir"] = os.path.abspath(self.kwargs["dir"])

    def _knows_positions(self) -> bool:
        return (self.kwargs["mode"] or os.environ.get("WANDB_MODE")) not in ("offline", "dryrun", "disabled")

    def _open(self, trial: Trial) -> tuple[Any, str | None]:
        wandb, sweep = _wandb(), trial.trial_id.rpartition("-")[0]
        # The driver's output and its machine's load belong to no one trial.
        settings = wandb.Settings(console="off", x_disable_stats=True, silent=True)
        named = {"name": str(trial), "project": self.project, "group": self.group or sweep, "settings": settings}
        fixed = {"id": _run_id(trial.trial_id), "resume": "allow", "reinit": "create_new"}
        run = wandb.init(**{**named, "config": self._kept(trackers.plain(trial.config)), **self.kwargs, **fixed})
        return run, run.summary.get(_POSITION) if run.resumed else None

    def _send(self, run: Any, result: dict[str, Any], position: str) -> None:
        values = by_name({name: value for name, value in result.items() if name not in _NOT_LOGGED})
        if self.log_config:
            values |= by_name(trackers.plain(result["config"]), "config/")
        run.log({**self._kept(values), _POSITION: position})

    def _close(self, run: Any, trial: Trial, ending: str) -> None:
        run.config.update(self._kept(trackers.plain(trial.config)), allow_val_change=True)
        if self.upload_checkpoints and trial.checkpoint:
            artifact = _wandb().Artifact(f"checkpoint_{_run_id(trial.trial_id)}", type="model")
            with trial.checkpoint.as_directory() as folder:
                artifact.add_dir(folder)
                run.log_artifact(artifact)
        run.finish(exit_code=int(ending != "succeeded"))

    def _kept(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: value
            for name, value in values.items()
            if not any(name == each or name.startswith(f"{each}/") for each in self.excludes)
        }


def setup_wandb(
    config: Mapping[str, Any] | None = None,
    api_key: str | None = None,
    api_key_file: str | None = None,
    rank_zero_only: bool = True,
    **kwargs: Any,
) -> Any:
    """In a trial or a rank: start the job's run, or take it up after a restart. Further keywords go to `wandb.init`.

    On other ranks than 0 the run is disabled, unless `rank_zero_only` is off.
    """
    identity, name, is_first = trackers.own_run()
    if rank_zero_only and not is_first:
        return _wandb().init(mode="disabled")
    _export_key(api_key, api_key_file)
    identity = identity if is_first or not identity else f"{identity}-rank{os.environ['RANK']}"
    defaults = {
        "id": identity and _run_id(identity),
        "resume": "allow" if identity else None,
        "name": name,
        "project": os.environ.get("WANDB_PROJECT_NAME"),
        "group": os.environ.get("WANDB_GROUP_NAME"),
    }
    return _wandb().init(**{**defaults, "config": trackers.plain(config or {}), **kwargs})


def _wandb() -> Any:
    try:
        import wandb
    except ImportError as error:
        raise ImportError("logging to Weights & Biases needs its client: pip install wandb", name="wandb") from error
    return wandb


def _export_key(key: str | None, file: str | None) -> None:
    if key and file:
        raise ValueError("give api_key or api_key_file, but not both")
    if key := Path(file).expanduser().read_text().strip() if file else key:
        os.environ["WANDB_API_KEY"] = key


def _run_id(identity: str) -> str:
    return re.sub(r"[^\w.-]", lambda found: f"_{ord(found[0]):x}", identity)
