name: classifier
entrypoint: python3 -m determined.launch.torch_distributed --trial model_def:ClassifierTrial
data:
  folder: null  # CIFAR-10's. Without one, it learns the digits.
hyperparameters:
  global_batch_size: 64
  learning_rate: 3e-3
  model: {width: 16, dropout: .1}
searcher:
  name: single
  metric: validation_loss
  max_length: {batches: 230}
min_validation_period: {epochs: 2}
resources:
  slots_per_trial: 2
profiling:
  enabled: true
reproducibility:
  experiment_seed: 0
