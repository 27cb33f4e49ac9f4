"""A Celery application that trains on Fleet. It needs only `celery[redis]`, and imports nothing of Fleet's.

Start its worker in this folder with `celery -A tasks worker`, and then run `pipeline.py`.
"""

import os

from celery import Celery
from connection import celery_settings

app = Celery("tasks")
app.conf.update(celery_settings(os.environ["FLEET_REDIS_URL"]))


def job(**spec):
    """A Fleet job, as a signature that chains, groups and chords can hold."""
    return app.signature("fleet.submit", args=[spec], queue="fleet")


@app.task
def choose_best(results):
    return min(results, key=lambda result: result["metrics"]["loss"])


@app.task
def publish(evaluation):
    """A real application would register the model, or tell its users."""
    return {"error": evaluation["metrics"]["error"], "model": evaluation["outputs"]["model.json"]}


@app.task
def alert(task_id):
    cause = app.AsyncResult(task_id).get(timeout=10, propagate=False, disable_sync_subtasks=False)
    print(f"task {task_id} has failed: {cause}")
