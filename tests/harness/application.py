"""A user's Celery application: a worker that cannot import Fleet, and a client in this process."""

import json
import os
import runpy
import sys
import sysconfig
import textwrap
from pathlib import Path

from celery import Celery
from celery.backends.redis import RedisBackend

from tests.harness.jobs import PRELUDE, Gate
from tests.harness.processes import Process

EXAMPLE = Path(__file__).parents[2] / "examples/celery_app"
celery_settings = runpy.run_path(str(EXAMPLE / "connection.py"))["celery_settings"]

WITHOUT_FLEET = [sys.executable, "-S"]
"""With `bare_env`, this interpreter has the libraries, and not the link by which Fleet is installed."""

_TASKS = """
import importlib.util, json, os
from celery import Celery

assert importlib.util.find_spec("fleet") is None
app = Celery("shop")
app.conf.update(json.loads(os.environ["SETTINGS"]))

@app.task(name="note")
def note(*arguments, tag=""):
    with open(os.environ["NOTES"], "a") as notes:
        notes.write(json.dumps([tag, arguments]) + "\\n")
    return arguments[0] if arguments else tag
"""


def bare_env(**variables):
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("FLEET_", "PYTHON"))}
    return {**kept, "PYTHONPATH": sysconfig.get_path("purelib"), **variables}


class Application:
    """Its one task, `note`, records its arguments and returns the first. Its worker takes `celery` and `shop`."""

    def __init__(self, folder, url, **settings):
        folder.mkdir(parents=True)
        (folder / "shop.py").write_text(_TASKS)
        self._notes = folder / "notes"
        self._notes.touch()
        settings = {
            **celery_settings(url),
            "result_chord_retry_interval": 0.2,
            "database_create_tables_at_setup": False,
            **settings,
        }
        self.app = Celery(set_as_current=False)
        self.app.conf.update(settings)
        command = [
            *WITHOUT_FLEET,
            "-m",
            "celery",
            "-A",
            "shop",
            "worker",
            "-P",
            "threads",
            "-Q",
            "celery,shop",
            "-l",
            "info",
        ]
        env = bare_env(SETTINGS=json.dumps(settings), NOTES=str(self._notes))
        self.worker = Process(command, folder / "worker.log", env, folder)

    def start(self):
        self.worker.start().wait_until(lambda: " ready." in self.worker.output(), "the application's worker")
        return self

    def job(self, source="pass", **spec):
        """A signature for a job that runs this source, which can use what `tests.harness.start` offers."""
        command = ["python", "-c", PRELUDE + textwrap.dedent(source)]
        spec = {"command": command, "env": {"GATES": str(Gate.folder())}, **spec}
        return self.app.signature("fleet.submit", args=[spec], queue="fleet")

    def note(self, tag, **options):
        return self.app.signature("note", kwargs={"tag": tag}, **options)

    def notes(self, tag):
        """The arguments of each call with this tag."""
        calls = map(json.loads, self._notes.read_text().splitlines())
        return [arguments for noted, arguments in calls if noted == tag]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.worker.discard()
        if isinstance(self.app.backend, RedisBackend):
            # A result that is collected once this Redis has gone would stall a later test, trying to unsubscribe.
            self.app.backend.result_consumer.subscribed_to.clear()
        self.app.close()
