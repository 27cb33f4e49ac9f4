"""Trains at three learning rates, and evaluates and publishes the best model. Give it what `fleet pack` prints."""

import sys

from celery import chain, group
from tasks import alert, choose_best, job, publish

code = sys.argv[1]
pipeline = chain(
    group(job(command="train.py", working_dir=code, params={"lr": lr}) for lr in (0.001, 0.01, 0.1)),
    choose_best.s(),
    job(command="evaluate.py", working_dir=code, start_from="previous"),
    publish.s(),
)
print(pipeline.on_error(alert.s()).delay().get())
