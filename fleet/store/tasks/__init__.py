"""Celery tasks on the queue `fleet`: their messages, their cancellation, and the results that they are owed."""
