"""Every decision that the coordinator makes. There is no I/O here: time and randomness come in as values.

`decide` is the entry point. `lifecycle` starts, retries and ends jobs. `checkpoints` decides when a checkpoint is
committed, and `retention` when one is deleted. `scheduler` places jobs, and `scheduler.preemption` chooses victims.
"""

from fleet.core.decide import decide

__all__ = ["decide"]
