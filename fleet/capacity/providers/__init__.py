"""Where the autoscaler gets machines: the operator's commands, Slurm or EC2."""
