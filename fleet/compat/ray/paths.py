"""Ray's import paths, present and older, and where the names in each come from. `importing` explains the notation."""

_TRAIN, _TUNE, _DATA = "fleet.compat.ray.for_train", "fleet.compat.ray.for_tune", "fleet.compat.ray.for_data"
_CONFIGS, _OLDER = "fleet.compat.ray.configs", "fleet.compat.ray.older_checkpoints"
_TORCH, _HELPERS = "fleet.compat.ray.for_torch", "fleet.compat.ray.helpers"
_DOMAINS = "fleet.compat.ray.domains"
_MLFLOW, _WANDB = "fleet.tune.logger.mlflow", "fleet.tune.logger.wandb"

_ALL_CONFIGS = [_CONFIGS, "fleet.train:CheckpointConfig FailureConfig ScalingConfig"]
_RESULT = ["fleet.train:Result"]
_CONSTANTS = ["fleet.compat.ray.constants"]
_SESSION = ["fleet.compat.ray.older_session"]
_LOGGERS = ["fleet.tune.logger", f"{_HELPERS}:pretty_print"]
_SCHEDULERS = ["fleet.tune.schedulers", "fleet.compat.ray.pbt_replay:PopulationBasedTrainingReplay"]
_TRAINABLE = ["fleet.tune:Trainable with_parameters with_resources"]
_ANALYSIS = ["fleet.tune:ExperimentAnalysis"]
_TRIAL = ["fleet.tune.experiment"]
_SAMPLE = [
    _DOMAINS,
    "fleet.tune.search.samplers",
    "fleet.tune.search.sample:Categorical Domain Float Function Integer choice lograndint qlograndint qrandint qrandn "
    "randint randn sample_from",
]
_UTILITIES = [f"{_HELPERS}:flatten_dict unflatten_dict validate_save_restore"]

_SEARCH = {
    "": ["fleet.tune.search", "fleet.tune:grid_search", f"{_TUNE}:create_searcher"],
    ".basic_variant": ["fleet.tune.search:BasicVariantGenerator"],
    ".concurrency_limiter": ["fleet.tune.search:ConcurrencyLimiter"],
    ".repeater": ["fleet.tune.search:Repeater"],
    ".searcher": ["fleet.tune.search:Searcher"],
    ".suggestion": ["fleet.tune.search:ConcurrencyLimiter Searcher"],
    ".search_algorithm": ["fleet.tune.search:SearchAlgorithm=Searcher"],
    ".sample": _SAMPLE,
    ".variant_generator": ["fleet.tune:grid_search", f"{_HELPERS}:generate_variants parse_spec_vars"],
    **{
        path: [f"fleet.tune.search.{name}"]
        for name in ("bayesopt", "bohb", "hyperopt", "optuna")
        for path in (f".{name}", f".{name}.{name}_search")
    },
}
_SEARCH[""].append("fleet.tune.search:SearchAlgorithm=Searcher")

_BELOW_RAY: dict[str, list[str]] = {
    "cloudpickle": ["fleet.cloudpickle"],
    "exceptions": ["fleet.model.errors:RayError=FleetError RayTaskError=TrainingFailedError"],
    "util": [],
    "util.annotations": [f"{_HELPERS}:Deprecated=annotation DeveloperAPI=annotation PublicAPI=annotation"],
    # Ray Data
    "data": [_DATA, "fleet.data"],
    "data.context": ["fleet.data:DataContext"],
    "data.dataset": ["fleet.data:Dataset MaterializedDataset=Dataset", "fleet.data.dataset:Schema"],
    "data.iterator": ["fleet.data:DataIterator"],
    # Ray Train
    "train": [_TRAIN, _CONFIGS, "fleet.train"],
    "train.base_trainer": ["fleet.train:TrainingFailedError"],
    "train.collective": ["fleet.train.collective"],
    "train.constants": _CONSTANTS,
    "train.context": [f"{_TRAIN}:get_context", "fleet.train:TrainContext"],
    "train.data_parallel_trainer": ["fleet.train:DataParallelTrainer"],
    "train.huggingface": [],
    "train.huggingface.transformers": ["fleet.train.huggingface.transformers"],
    "train.lightning": ["fleet.train.lightning"],
    "train.torch": [_TORCH, "fleet.train.torch"],
    "train.torch.config": ["fleet.train.torch:TorchConfig"],
    "train.torch.torch_trainer": [_TORCH],
    "train.v2": [],
    "train.v2.api": [],
    "train.v2.api.callback": ["fleet.train:UserCallback"],
    "train.v2.api.config": _ALL_CONFIGS,
    "train.v2.api.data_parallel_trainer": ["fleet.train:DataParallelTrainer"],
    "train.v2.api.exceptions": ["fleet.train:ControllerError TrainingFailedError WorkerGroupError"],
    "train.v2.api.result": _RESULT,
    "train.v2.torch": [],
    "train.v2.torch.torch_trainer": [_TORCH],
    # Ray Tune
    "tune": [_TUNE, _CONFIGS, _DOMAINS, "fleet.tune"],
    "tune.analysis": _ANALYSIS,
    "tune.analysis.experiment_analysis": _ANALYSIS,
    "tune.callback": ["fleet.tune:Callback"],
    "tune.error": ["fleet.tune:TuneError"],
    "tune.execution": [],
    "tune.execution.placement_groups": ["fleet.tune:PlacementGroupFactory"],
    "tune.experiment": _TRIAL,
    "tune.experiment.trial": _TRIAL,
    "tune.integration": [],
    "tune.integration.pytorch_lightning": ["fleet.tune.integration.pytorch_lightning"],
    "tune.integration.ray_train": ["fleet.tune.integration.train"],
    **{f"tune.logger{path}": _LOGGERS for path in ("", ".csv", ".json", ".logger", ".tensorboardx")},
    "tune.progress_reporter": [f"{_TUNE}:CLIReporter JupyterNotebookReporter ProgressReporter"],
    "tune.registry": [f"{_TUNE}:get_trainable_cls register_trainable"],
    "tune.result": _CONSTANTS,
    "tune.result_grid": ["fleet.tune:ResultGrid"],
    "tune.schedulers": [*_SCHEDULERS, f"{_TUNE}:create_scheduler"],
    **{
        f"tune.schedulers.{name}": _SCHEDULERS
        for name in ("async_hyperband", "hb_bohb", "hyperband", "median_stopping_rule", "pbt", "trial_scheduler")
    },
    **{f"tune.search{path}": sources for path, sources in _SEARCH.items()},
    "tune.stopper": ["fleet.tune.stopper"],
    "tune.trainable": _TRAINABLE,
    "tune.trainable.trainable": _TRAINABLE,
    "tune.tune": [f"{_TUNE}:run"],
    "tune.tune_config": [f"{_TUNE}:TuneConfig"],
    "tune.tuner": [f"{_TUNE}:Tuner"],
    "tune.utils": _UTILITIES,
    "tune.utils.util": _UTILITIES,
    # Paths of earlier releases
    "air": [*_ALL_CONFIGS, *_RESULT, f"{_OLDER}:Checkpoint"],
    "air.checkpoint": [f"{_OLDER}:Checkpoint"],
    "air.config": _ALL_CONFIGS,
    "air.constants": _CONSTANTS,
    "air.result": _RESULT,
    "air.session": _SESSION,
    **{f"{package}.mlflow": [_MLFLOW] for package in ("air.callbacks", "air.integrations", "tune.integration")},
    **{f"{package}.wandb": [_WANDB] for package in ("air.callbacks", "air.integrations", "tune.integration")},
    "air.callbacks": [],
    "air.integrations": [],
    "tune.sample": _SAMPLE,
    **{f"tune.suggest{path}": sources for path, sources in _SEARCH.items()},
    "tune.trial": _TRIAL,
}

MODULES = {f"ray.{path}": sources for path, sources in _BELOW_RAY.items()}
