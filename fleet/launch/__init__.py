"""Ways to bring a job: job files, experiment files, launch layers and Trial classes."""
