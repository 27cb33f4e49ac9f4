name: classifier-search
entrypoint: model_def:ClassifierTrial
data:
  folder: null  # CIFAR-10's. Without one, it learns the digits.
hyperparameters:
  global_batch_size: {type: categorical, vals: [32, 64]}
  learning_rate: {type: log, minval: -4, maxval: -1.5, base: 10}
  model:
    width: {type: int, minval: 8, maxval: 24}
    dropout: {type: double, minval: 0, maxval: .5}
searcher:
  name: adaptive_asha
  metric: accuracy
  smaller_is_better: false
  max_trials: 16
  max_time: 9
  time_metric: epochs
  divisor: 3
reproducibility:
  experiment_seed: 0
