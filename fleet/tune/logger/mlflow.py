"""Logging to MLflow, from a sweep's driver or from a rank."""

import contextlib
import functools
import os
import re
import time
from collections.abc import Mapping
from typing import Any

from fleet.model.errors import SpecError
from fleet.model.metrics import flatten
from fleet.tune.experiment import Trial
from fleet.tune.logger import trackers

__all__ = ["MLflowLoggerCallback", "setup_mlflow"]

_ID_TAG, _POSITION_TAG = "fleet.id", "fleet.last_result"
_STATUS = {"succeeded": "FINISHED", "failed": "FAILED", "cancelled": "KILLED"}
_LONGEST_NAME, _LONGEST_VALUE = 250, 500


class MLflowLoggerCallback(trackers.TrackerCallback):
    """Makes a run of each trial, with its config as parameters and its results as metrics by `training_iteration`.

    With `save_artifact`, the trial's last checkpoint is added when it ends. `tracking_token` is not stored with the
    sweep: it is put in this process's MLFLOW_TRACKING_TOKEN, which only the local fleet's jobs inherit.
    """

    def __init__(
        self,
        tracking_uri: str | None = None,
        *,
        registry_uri: str | None = None,
        experiment_name: str | None = None,
        tags: Mapping[str, Any] | None = None,
        tracking_token: str | None = None,
        save_artifact: bool = False,
        log_params_on_trial_end: bool = False,
    ) -> None:
        super().__init__()
        if tracking_token:
            os.environ["MLFLOW_TRACKING_TOKEN"] = tracking_token
        self.tracking_uri = _absolute(os.fspath(tracking_uri or _mlflow().get_tracking_uri()))
        self.registry_uri, self.tags = registry_uri, dict(tags or {})
        self.experiment_name = experiment_name or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        self._save_artifact, self._params_at_end = save_artifact, log_params_on_trial_end

    def setup(self, *args: Any, **info: Any) -> None:
        _ = self._client  # A wrong address or a missing package fails the sweep before any trial has run.

    @functools.cached_property
    def _client(self) -> Any:
        return _mlflow().MlflowClient(self.tracking_uri, self.registry_uri)

    @functools.cached_property
    def _experiment_id(self) -> str:
        return _experiment(self._client, self.experiment_name, None, create=True)

    def _open(self, trial: Trial) -> tuple[Any, str | None]:
        run = _find_or_create(self._client, self._experiment_id, trial.trial_id, str(trial), self.tags)
        if not (self._params_at_end or run.data.params):
            _log_params(self._client, run.info.run_id, trial.config)
        return run.info.run_id, run.data.tags.get(_POSITION_TAG)

    def _send(self, run: Any, result: dict[str, Any], position: str) -> None:
        entities, values = _mlflow().entities, trackers.numbers(result)
        step, at_ms = int(values.get("training_iteration", 0)), int(1000 * values.pop("timestamp", time.time()))
        metrics = [entities.Metric(_name(name), float(value), at_ms, step) for name, value in values.items()]
        self._client.log_batch(run, metrics=metrics, tags=[entities.RunTag(_POSITION_TAG, position)])

    def _close(self, run: Any, trial: Trial, ending: str) -> None:
        if self._params_at_end and ending != "cancelled" and not self._client.get_run(run).data.params:
            _log_params(self._client, run, trial.config)
        if self._save_artifact and trial.checkpoint:
            with trial.checkpoint.as_directory() as folder:
                self._client.log_artifacts(run, folder, "checkpoint")
        self._client.set_terminated(run, _STATUS[ending])


def setup_mlflow(
    config: Mapping[str, Any] | None = None,
    tracking_uri: str | None = None,
    registry_uri: str | None = None,
    experiment_id: str | None = None,
    experiment_name: str | None = None,
    tracking_token: str | None = None,
    artifact_location: str | None = None,
    run_name: str | None = None,
    create_experiment_if_not_exists: bool = False,
    tags: Mapping[str, Any] | None = None,
    rank_zero_only: bool = True,
) -> Any:
    """In a trial or a rank: start the job's run, or take it up after a restart, and return the module `mlflow`.

    On other ranks than 0 it returns an object that ignores every call, unless `rank_zero_only` is off.
    """
    identity, name, is_first = trackers.own_run()
    if rank_zero_only and not is_first:
        return _Ignoring()
    mlflow, config = _mlflow(), dict(config or {})
    given = config.pop("mlflow") if isinstance(config.get("mlflow"), Mapping) else {}
    if tracking_token:
        os.environ["MLFLOW_TRACKING_TOKEN"] = tracking_token
    if uri := tracking_uri or given.get("tracking_uri"):
        mlflow.set_tracking_uri(uri)
    if registry_uri:
        mlflow.set_registry_uri(registry_uri)
    client = mlflow.MlflowClient()
    experiment_name = experiment_name or given.get("experiment_name") or os.environ.get("MLFLOW_EXPERIMENT_NAME")
    experiment_id = experiment_id or given.get("experiment_id")
    experiment_id = experiment_id or _experiment(
        client, experiment_name, artifact_location, create_experiment_if_not_exists
    )
    identity = identity if is_first or not identity else f"{identity}-rank{os.environ['RANK']}"
    run = _find_or_create(client, experiment_id, identity or os.urandom(8).hex(), run_name or name, tags or {})
    mlflow.set_experiment(experiment_id=experiment_id)
    mlflow.start_run(run_id=run.info.run_id)
    if not run.data.params:
        _log_params(client, run.info.run_id, config)
    return mlflow


class _Ignoring:
    def __getattr__(self, name: str) -> "_Ignoring":
        return self

    def __call__(self, *_: object, **__: object) -> "_Ignoring":
        return self


def _mlflow() -> Any:
    try:
        import mlflow
    except ImportError as error:
        raise ImportError("logging to MLflow needs its client: pip install mlflow", name="mlflow") from error
    return mlflow


def _absolute(uri: str) -> str:
    """The driver has another working folder than the program that names a local store."""
    if local := re.fullmatch(r"(sqlite:///|file:(?!/)|(?![\w+]+:|databricks))([^/].*)", uri):
        return local[1] + os.path.abspath(os.path.expanduser(local[2]))
    return uri


def _experiment(client: Any, name: str | None, artifact_location: str | None, create: bool) -> str:
    if name is None:
        return os.environ.get("MLFLOW_EXPERIMENT_ID", "0")
    if client.get_experiment_by_name(name) is None:
        if not create:
            raise SpecError(
                f"MLflow has no experiment {name!r}; create it, or pass create_experiment_if_not_exists=True"
            )
        with contextlib.suppress(_mlflow().MlflowException):  # Another trial may have just created it.
            return str(client.create_experiment(name, artifact_location))
        if client.get_experiment_by_name(name) is None:
            return str(client.create_experiment(name, artifact_location))
    return str(client.get_experiment_by_name(name).experiment_id)


def _find_or_create(client: Any, experiment_id: str, identity: str, name: str | None, tags: Mapping[str, Any]) -> Any:
    key = re.sub(r"[^\w.-]", lambda found: f"%{ord(found[0]):x}", identity)  # It goes into a query.
    for run in client.search_runs([experiment_id], f"tags.`{_ID_TAG}` = '{key}'", max_results=1):
        client.update_run(run.info.run_id, status="RUNNING")
        return run
    tags = {"trial_name": name or "", **tags, _ID_TAG: key}
    return client.create_run(experiment_id, tags={tag: str(value) for tag, value in tags.items()}, run_name=name)


def _log_params(client: Any, run_id: str, config: Mapping[str, Any]) -> None:
    values = {_name(name): str(value)[:_LONGEST_VALUE] for name, value in flatten(trackers.plain(config)).items()}
    client.log_batch(run_id, params=[_mlflow().entities.Param(*item) for item in values.items()])


def _name(name: str) -> str:
    """MLflow allows few characters, and no name that would lead out of a folder."""
    parts = re.sub(r"[^\w ./-]", "_", name[:_LONGEST_NAME]).split("/")
    return "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)
