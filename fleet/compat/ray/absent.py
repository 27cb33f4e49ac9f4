"""What Fleet lacks of Ray, and what to use instead."""

_TASKS = (
    "Fleet has no tasks or actors. Run a function as a job with TorchTrainer or fleet.submit, or many of them with a "
    "Tuner. Inside a trial, fleet.tune.get_executor() runs functions on its further bundles."
)
_FRAMEWORKS = "Fleet trains with PyTorch: use TorchTrainer, or call tune.report from a callback of your own."
_SEARCHERS = "Use OptunaSearch, HyperOptSearch, BayesOptSearch or TuneBOHB, or write a Searcher (docs/tune-search.md)."
_TRACKERS = "Use MLflowLoggerCallback or WandbLoggerCallback, or subclass LoggerCallback."

_BY_ADVICE = {
    "docs/migrating.md lists what Fleet has of Ray.": "ray",
    _TASKS: (
        "ray.remote ray.actor ray.method ray.wait ray.kill ray.cancel ray.get_actor ray.get_runtime_context ray.dag "
        "ray.workflow ray.util.ActorPool ray.util.actor_pool ray.util.queue ray.util.multiprocessing ray.util.joblib "
        "ray.util.placement_group ray.util.scheduling_strategies ray.util.collective"
    ),
    "Run `fleet nodes`, or call ray.cluster_resources().": "ray.nodes",
    "Submit jobs with fleet.submit or `fleet submit`.": "ray.job_submission",
    "Fleet does not serve models. Download the checkpoint, and serve it with another tool.": "ray.serve ray.llm",
    "RLlib runs on Ray's actors, which Fleet lacks. Run this program on Ray.": "ray.rllib ray.tune.register_env",
    f"TensorFlow is not supported. {_FRAMEWORKS}": (
        "ray.train.tensorflow ray.tune.integration.keras ray.air.integrations.keras"
    ),
    _FRAMEWORKS: (
        "ray.train.xgboost ray.train.lightgbm ray.train.sklearn ray.train.v2.jax ray.tune.integration.xgboost "
        "ray.tune.integration.lightgbm"
    ),
    "Run a Horovod script with `python -m fleet.launch.horovod` (docs/launch-layers.md).": "ray.train.horovod",
    "Fleet does not run torchft. It replaces a failed rank of a DDP job itself (docs/recovery.md).": (
        "ray.train.v2.torch.torchft_config"
    ),
    "Fleet has none of Ray's examples. Copy the file that you need into your project.": (
        "ray.train.examples ray.tune.examples"
    ),
    "Use torch.autocast and torch.amp.GradScaler.": (
        "ray.train.torch.accelerate ray.train.torch.prepare_optimizer ray.train.torch.backward"
    ),
    "Use TorchTrainer, with the framework's own Trainer in its function (docs/frameworks.md).": (
        "ray.train.lightning.LightningTrainer ray.train.lightning.LightningConfigBuilder "
        "ray.train.huggingface.TransformersTrainer ray.train.huggingface.AccelerateTrainer ray.train.Trainer"
    ),
    "Save with tune.report(metrics, checkpoint=Checkpoint.from_directory(folder)); load with tune.get_checkpoint().": (
        "ray.tune.checkpoint_dir"
    ),
    "Use a Tuner, or tune.run.": "ray.tune.Experiment ray.tune.run_experiments",
    _SEARCHERS: "ray.tune.search ray.tune.suggest",
    "Use ASHAScheduler, HyperBandScheduler, MedianStoppingRule or PopulationBasedTraining.": "ray.tune.schedulers",
    _TRACKERS: "ray.air.integrations ray.tune.logger",
    "Transform the rows with map_batches.": "ray.data.preprocessors ray.data.preprocessor",
    "docs/data.md lists the sources and the transforms.": "ray.data",
}

ABSENT = {name: advice for advice, names in _BY_ADVICE.items() for name in names.split()}
