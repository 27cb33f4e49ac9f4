"""Named models: copies of checkpoints that belong to no job."""
