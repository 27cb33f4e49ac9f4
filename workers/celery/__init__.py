"""The worker's Celery application: one task for each rank."""
