"""Gives Celery tasks their progress and results, and sends the tasks that follow them."""
