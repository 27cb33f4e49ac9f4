"""The keys of an experiment file: those that Fleet honours, and why it cannot honour the others."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, JsonValue, ValidationError, model_validator

from fleet.launch.documents import Keys, typed
from fleet.model.errors import FieldError
from fleet.model.fields import Model, Text, Whole, dotted, explained, unknown_key

M = TypeVar("M", bound=Model)
Count = Annotated[Whole, Field(ge=1)]
Natural = Annotated[Whole, Field(ge=0)]
Device = Literal["cpu", "cuda", "gpu", "rocm"]
Warnings = list[tuple[Keys, str]]

UNITS = ("batches", "epochs", "records")


def _one_unit(value: object) -> object:
    if isinstance(value, Mapping) and len(value) == 1 and (unit := next(iter(value))) not in UNITS:
        raise ValueError(unknown_key((unit,), UNITS).replace("key", "unit", 1))
    if not (isinstance(value, Mapping) and len(value) == 1):
        raise ValueError("should be one of {batches: N}, {epochs: N} and {records: N}")
    return typed(value)


Period = Annotated[dict[str, Natural], BeforeValidator(_one_unit)]
Length = Annotated[dict[str, Count], BeforeValidator(_one_unit)]

_CONTAINER = "a job's container has the node's own network, devices, shared memory and user"
_CREDENTIAL = "it is not stored with the job; the nodes and you use the AWS_* variables"
_FUSION = "it tunes Horovod under a Trial, and Trials run on DDP"
_NO_EQUIVALENT = "Fleet has nothing of the kind"

UNSUPPORTED: dict[str, dict[str, str]] = {
    "": {
        "data_layer": "read data with a DataLoader or fleet.data",
        "debug": "set TORCH_DISTRIBUTED_DEBUG or NCCL_DEBUG in the environment",
        **dict.fromkeys(("integrations", "internal", "labels", "security"), _NO_EQUIVALENT),
        "workspace": "there are only projects",
        "log_policies": "logs do not steer restarts",
        **dict.fromkeys(("pbs", "slurm"), "Fleet places jobs itself"),
        "preemption_timeout": "the workers' FLEET_STOP_GRACE_S sets it",
        "retention_policy": "logs are kept with their job",
        "tensorboard_storage": "TensorBoard's files are kept with the job's outputs",
    },
    "checkpoint_storage": {
        **dict.fromkeys(("access_key", "secret_key", "endpoint_url"), _CREDENTIAL),
        **dict.fromkeys(("propagation", "checkpoint_path", "tensorboard_path"), "the node stores checkpoints"),
        **dict.fromkeys(
            ("account_url", "connection_string", "container", "credential", "hdfs_path", "hdfs_url", "user"),
            "checkpoints go to a folder or to S3",
        ),
    },
    "environment": {
        "registry_auth": "it would be stored with the job; list APPTAINER_DOCKER_USERNAME and _PASSWORD in `secrets`",
        **dict.fromkeys(("add_capabilities", "drop_capabilities", "pod_spec", "ports", "proxy_ports"), _CONTAINER),
    },
    "optimizations": {
        **dict.fromkeys(("auto_tune_tensor_fusion", "tensor_fusion_cycle_time", "tensor_fusion_threshold"), _FUSION),
        **dict.fromkeys(("grad_updates_size_file", "gradient_compression"), _FUSION),
    },
    "profiling": {
        **dict.fromkeys(("begin_on_batch", "end_after_batch"), "a profile covers the whole job; see trace_steps"),
        "sync_timings": "a profile never waits for the GPU; see trace_steps",
    },
    "resources": {
        **dict.fromkeys(("devices", "shm_size"), _CONTAINER),
        "native_parallel": "each slot is a rank",
        "slots": "use slots_per_trial",
        "weight": "weights are projects'; see `fleet project`",
    },
}


class Searcher(Model):
    name: Literal["single", "random", "grid", "async_halving", "adaptive_asha"] = "single"
    metric: Text | None = None
    smaller_is_better: bool = True
    max_length: Length | None = None
    max_time: Count | None = None
    time_metric: Text | None = None
    max_trials: Count | None = None
    max_concurrent_trials: Natural = 16
    divisor: Annotated[float, Field(gt=1, allow_inf_nan=False)] = 4
    num_rungs: Annotated[Count, Field(le=100)] | None = None
    max_rungs: Count = 5
    bracket_rungs: list[Annotated[Count, Field(le=100)]] = []
    mode: Literal["aggressive", "standard", "conservative"] = "standard"
    stop_once: bool | None = None
    source_checkpoint_uuid: Text | None = None
    source_trial_id: Text | None = None


class Resources(Model):
    slots_per_trial: Natural = 1
    max_slots: Count | None = None
    priority: Annotated[Whole, Field(ge=1, le=99)] = 42
    resource_pool: Text = ""
    agent_label: Text = ""
    is_single_node: bool = False


class Storage(Model):
    type: Literal["shared_fs", "directory", "s3", "gcs", "azure", "hdfs"] | None = None
    host_path: Text | None = None
    storage_path: Text | None = None
    container_path: Text | None = None
    bucket: Text | None = None
    prefix: Text | None = None
    save_experiment_best: Natural = 0
    save_trial_best: Natural = 1
    save_trial_latest: Natural = 1

    @model_validator(mode="after")
    def _has_location(self) -> Self:
        needed = {"shared_fs": "host_path", "directory": "container_path", "s3": "bucket"}.get(self.type or "")
        if needed and not getattr(self, needed):
            raise ValueError(f"the type {self.type} needs {needed}")
        if self.type is None and (self.host_path or self.container_path or self.bucket):
            raise ValueError("needs a type: shared_fs, directory or s3")
        return self


class BindMount(Model):
    host_path: Text
    container_path: Text
    read_only: bool = False
    propagation: Literal["private", "rprivate", "slave", "rslave", "shared", "rshared"] = "rprivate"


class Environment(Model):
    environment_variables: dict[Device, list[Text]] = {}
    image: dict[Device, Text | None] = {}
    force_pull_image: bool = False
    """Every job asks the registry what its tag now names, so this changes nothing."""

    @model_validator(mode="before")
    @classmethod
    def _for_any_device(cls, given: Any) -> Any:
        shared = [name for name in ("environment_variables", "image") if isinstance(given.get(name), list | str)]
        return {**given, **{name: {"cpu": given[name], "cuda": given[name]} for name in shared}}


class Optimizations(Model):
    aggregation_frequency: Count = 1
    average_aggregated_gradients: bool = True
    average_training_metrics: bool = True
    mixed_precision: Literal["O0", "O1", "O2", "O3", "bf16", "fp16"] = "O0"


class Profiling(Model):
    enabled: bool = True


class Reproducibility(Model):
    experiment_seed: Annotated[Natural, Field(lt=2**63)] | None = None


class Config(Model):
    entrypoint: Annotated[Text | list[Text], Field(min_length=1)]
    name: Text | None = None
    description: Text | None = None
    data: dict[Text, JsonValue] = {}
    hyperparameters: dict[Text, JsonValue] = {}
    searcher: Searcher = Searcher()
    resources: Resources = Resources()
    max_restarts: Natural = 5
    checkpoint_storage: Storage = Storage()
    checkpoint_policy: Literal["best", "all", "none"] = "best"
    min_checkpoint_period: Period = {"batches": 0}
    min_validation_period: Period = {"batches": 0}
    perform_initial_validation: bool = False
    scheduling_unit: Count = 100
    records_per_epoch: Natural = 0
    environment: Environment = Environment()
    bind_mounts: list[BindMount] = []
    optimizations: Optimizations = Optimizations()
    profiling: Profiling = Profiling()
    reproducibility: Reproducibility = Reproducibility()


def parse(fields: Mapping[str, Any], others: Collection[str], warnings: Warnings) -> Config:
    """`others` are further keys that the file may have, which a misspelt one may have meant."""
    fields = {name: typed(value) if name in ("data", "hyperparameters") else value for name, value in fields.items()}
    if isinstance(data := fields.get("data"), dict) and data.pop("secrets", None):
        why = "it would be stored with the job; name workers' variables in `secrets`, and list this file in .detignore"
        warnings.append((("data", "secrets"), why))
    for name, field in Config.model_fields.items():
        if isinstance(field.default, Model) and fields.get(name) is not None:
            fields[name] = _section(type(field.default), fields[name], (name,), (), warnings)
    return _section(Config, fields, (), others, warnings)


def _section(kind: type[M], given: object, keys: Keys, others: Collection[str], warnings: Warnings) -> M:
    if not isinstance(given, Mapping):
        raise FieldError([(keys, f"{dotted(keys)} should hold keys and values (got {repr(given)[:60]})")])
    unhonoured = UNSUPPORTED.get(dotted(keys), {})
    kept: dict[str, Any] = {}
    for name, value in given.items():
        if name not in unhonoured:
            kept |= {} if value is None else {name: value}
        elif typed(value) and (name, typed(value)) != ("weight", 1):  # An empty or disabled key needs no warning.
            warnings.append(((*keys, name), unhonoured[name]))
    if kind is Searcher and not isinstance(kept.get("max_length", {}), Mapping):
        kept["max_length"] = {"batches": kept["max_length"]}
    try:
        return kind.model_validate(kept)
    except ValidationError as error:
        raise explained(error, {*kind.model_fields, *unhonoured, *others}, keys) from None
