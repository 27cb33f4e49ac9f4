"""Fleet side by side with torchrun and Ray. docs/benchmarks.md gives each measure's method."""
