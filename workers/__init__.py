"""What runs on a node: the Celery worker, its agent, the fork servers, and the ranks' entry points."""
