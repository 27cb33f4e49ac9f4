"""Checking a service, as a deployment's file describes it, against what Fleet really takes."""

import os
import re
from pathlib import Path
from unittest import mock

import typer.main

from fleet.cli import application
from fleet.store.redis.address import Address
from fleet.system import settings

ROOT = Path(__file__).parents[2]
USERS = {"coordinator": "coordinator", "worker": "worker", "server": "server", "ui": "submitter", "flower": "flower"}
LONG_UPLOAD_S = 10**12 / 5e6
"""A checkpoint of 1 TB, to storage that takes 5 MB a second."""
# Where each command reads those of its variables that are not in Settings.
_READERS = {"server": "fleet/server/api/main.py", "ui": "fleet/server/main.py", "flower": "fleet/cli/viewers.py"}


def accepted(command, variables):
    """The options that Fleet makes of a command, with the `host` and `port` at which it would listen."""
    executable, name, *arguments = command
    assert Path(executable).name == "fleet"
    options = typer.main.get_command(application()).commands[name].make_context(name, arguments).params
    source = "".join((ROOT / path).read_text() for path in (settings.__file__, _READERS.get(name)) if path)
    assert {key for key in variables if key.startswith("FLEET_")} <= set(re.findall(r'"(FLEET_\w+)"', source))
    with mock.patch.dict(os.environ, variables, clear=True):
        loaded = settings.Settings.load()
    # The certificate that the URL names is not here.
    assert Address(loaded.redis_url.partition("?")[0]).user == USERS[name]
    if "http" in options:
        options["host"], options["port"] = settings.listening_address(options["http"] or loaded.http)
    return options


def unit_values(service, key):
    """Each value that a systemd unit gives that key."""
    return re.findall(rf"^{key}=(.*)", (ROOT / f"infra/systemd/fleet-{service}.service").read_text(), re.MULTILINE)
