"""Getting checkpoints from ranks to storage: reported ones, and snapshots of a plain script's folder."""
