"""A sweep's decisions. The engine turns the journal's rows into effects, and does no I/O."""
