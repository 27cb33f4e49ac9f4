"""The services' own logs."""

import subprocess
import sys

LOGS_AT_EVERY_LEVEL = """
import structlog
from fleet.system import logs

logs.configure(service="test")
for level in ("info", "warning", "error", "exception", "critical"):
    getattr(structlog.get_logger(), level)("a line")
print("carried on")
"""


def test_a_service_carries_on_when_its_log_is_on_a_full_disk():
    with open("/dev/full", "w") as full:
        run = subprocess.run([sys.executable, "-c", LOGS_AT_EVERY_LEVEL], stdout=subprocess.PIPE, stderr=full)
    assert run.stdout == b"carried on\n"
