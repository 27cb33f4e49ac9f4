"""Checking a service, as a deployment's file describes it, against what Fleet really takes."""

import os
import re
from pathlib import Path
from unittest import mock

import typer.main

from fleet.cli import application
from fleet.store.address import Address
from fleet.system import settings

ROOT = Path(__file__).parents[2]
USERS = {"coordinator": "coordinator", "worker": "worker", "ui": "submitter", "flower": "flower"}
# Where each command reads those of its variables that are not in Settings.
_READERS = {"ui": "fleet/web/server.py", "flower": "fleet/cli/flower.py"}


def accepted(command, variables):
    """The options that Fleet makes of a command, with the `host` and `port` at which it would listen."""
    executable, name, *arguments = command
    assert Path(executable).name == "fleet"
    options = typer.main.get_command(application()).commands[name].make_context(name, arguments).params
    source = "".join((ROOT / path).read_text() for path in (settings.__file__, _READERS.get(name)) if path)
    assert {key for key in variables if key.startswith("FLEET_")} <= set(re.findall(r'"(FLEET_\w+)"', source))
    with mock.patch.dict(os.environ, variables, clear=True):
        loaded = settings.Settings.load()
    for url, user in ((loaded.redis_url, USERS[name]), (loaded.driver_redis_url, "driver")):
        if user != "driver" or name == "worker":
            assert Address(url.partition("?")[0]).user == user  # The certificate that it names is not here.
    if "http" in options:
        options["host"], options["port"] = settings.listening_address(options["http"] or loaded.http)
    return options


def longest_stop_s():
    """How long a worker can take to exit after SIGTERM: its drain, the rest of its uploads, and its goodbye."""
    from workers import agent

    return settings.Settings.load().drain_s + agent._SHUTDOWN_S + 10
