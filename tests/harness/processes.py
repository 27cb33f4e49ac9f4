"""Starting, disturbing and waiting for processes."""

import contextlib
import random
import shutil
import signal
import socket
import subprocess
import time

import psutil

_reserved = []


def until(condition, what=None, timeout=90):
    """Wait for `condition()` to be true, and return its value. The timeout only turns a hang into a failure."""
    deadline, delay = time.monotonic() + timeout, 0.005
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up waiting for {what or condition}")
        time.sleep(delay)
        delay = min(delay * 1.5, 0.1)
    return value


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_port():
    """Below the range that outgoing connections use, and held over UDP so that no parallel test picks it too."""
    while True:
        port, claim = random.SystemRandom().randrange(10_000, 32_000), socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind(("127.0.0.1", port))
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            claim.close()
        else:
            _reserved.append(claim)
            return port


def program(name):
    found = shutil.which(name)
    assert found, f"{name} is not on PATH; `make setup` installs it into .tools/bin"
    return found


class Process:
    """A service that can be killed, frozen and started again. Its output goes to `log`."""

    def __init__(self, command, log, env=None, cwd=None):
        self.command, self.log, self.env, self.cwd = [str(word) for word in command], log, env, cwd
        self.popen = None

    @property
    def pid(self):
        return self.popen.pid

    @property
    def alive(self):
        return self.popen is not None and self.popen.poll() is None

    def output(self):
        return self.log.read_text(errors="replace")

    def start(self):
        with self.log.open("ab") as log:
            self.popen = subprocess.Popen(
                self.command, env=self.env, cwd=self.cwd, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        return self

    def wait_until(self, condition, what):
        def holds():
            assert self.alive, f"{self.command} exited:\n{self.output()[-3000:]}"
            return condition()

        return until(holds, what)

    def family(self):
        with contextlib.suppress(psutil.Error):
            return [psutil.Process(self.pid), *psutil.Process(self.pid).children(recursive=True)]
        return []

    def freeze(self):
        """With all its descendants, as when a machine is suspended."""
        self._signal_family(signal.SIGSTOP)

    def thaw(self):
        self._signal_family(signal.SIGCONT)

    def kill(self):
        if self.alive:
            self.popen.kill()
            self.popen.wait()

    def stop(self):
        if self.alive:
            self.thaw()
            self.popen.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.popen.wait(40)
            self.kill()

    def discard(self):
        if self.alive:
            self._signal_family(signal.SIGCONT)
            self.kill()

    def _signal_family(self, number):
        for member in self.family():
            with contextlib.suppress(psutil.Error):
                member.send_signal(number)
