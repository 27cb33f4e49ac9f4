"""infra/systemd under a real systemd, in a QEMU guest."""
