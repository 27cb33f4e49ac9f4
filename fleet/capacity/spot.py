"""Watches for EC2's notice that it is taking this spot instance back. Only `fleet worker --spot-notices` does."""

import http.client
import os
import signal
import sys
import threading
import time
from urllib.parse import urlsplit

from fleet.model.errors import SpecError

_METADATA = "http://169.254.169.254"
_EVERY_S = 2.0


class SpotNotices:
    def __init__(self) -> None:
        given = os.environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT")
        if not given and os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
            raise SpecError("--spot-notices needs the instance's metadata, but AWS_EC2_METADATA_DISABLED is set")
        address = urlsplit(given or _METADATA)
        if address.scheme != "http" or not address.hostname:
            raise SpecError(f"AWS_EC2_METADATA_SERVICE_ENDPOINT should be like {_METADATA} (got {given!r})")
        self._host, self._problem = address.netloc, ""

    def has_come(self) -> bool:
        try:
            status, token = self._ask("PUT", "api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "60"})
            if status == 200:
                status, _ = self._ask("GET", "meta-data/spot/instance-action", {"X-aws-ec2-metadata-token": token})
                if status in (200, 404):
                    self._problem = ""
                    return status == 200
            problem = f"HTTP {status}"
        except (OSError, ValueError, http.client.HTTPException) as error:
            problem = str(error) or type(error).__name__
        if not self._problem:
            _say(f"cannot ask {self._host} for spot notices, and will keep trying: {problem}")
        self._problem = problem
        return False

    def watch(self) -> None:
        """On a notice, stop this process as SIGTERM does, so that its jobs save and move."""

        def poll() -> None:
            try:
                while not self.has_come():
                    time.sleep(_EVERY_S)
                _say("EC2 is taking this instance back, so its worker is stopping")
            finally:
                os.kill(os.getpid(), signal.SIGTERM)

        threading.Thread(target=poll, name="spot notices", daemon=True).start()

    def _ask(self, method: str, path: str, headers: dict[str, str]) -> tuple[int, str]:
        connection = http.client.HTTPConnection(self._host, timeout=2)  # Unlike urllib, it never uses a proxy.
        try:
            connection.request(method, f"/latest/{path}", headers=headers)
            response = connection.getresponse()
            return response.status, response.read(4096).decode()
        finally:
            connection.close()


def _say(text: str) -> None:
    print(f"fleet: {text}", file=sys.stderr, flush=True)
