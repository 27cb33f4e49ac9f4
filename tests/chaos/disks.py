"""A node's own disk, which can be filled."""

import contextlib
import errno
import shutil
import subprocess
import threading

_ROOMY = 16 << 30
"""A tmpfs takes memory only for what it holds."""


class Disk:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={_ROOMY}", "disk", folder], check=True)
        (folder / "tmp").mkdir()
        self.variables = {"FLEET_HOME": folder / "home", "TMPDIR": folder / "tmp"}

    @contextlib.contextmanager
    def full(self):
        """As when another program takes every byte that comes free."""
        self._resize(shutil.disk_usage(self.folder).used + (16 << 20))
        ballast, over = self.folder / "ballast", threading.Event()

        def keep_full():
            while not over.wait(0.02):
                _fill(ballast)

        _fill(ballast)
        (filler := threading.Thread(target=keep_full, daemon=True)).start()
        try:
            yield
        finally:
            over.set()
            filler.join()
            self._resize(_ROOMY)
            ballast.unlink()

    def remove(self):
        subprocess.run(["umount", "--lazy", self.folder], check=True)

    def _resize(self, size):
        subprocess.run(["mount", "-o", f"remount,size={size}", self.folder], check=True)


def _fill(path):
    try:
        with path.open("ab", buffering=0) as file:
            while True:
                file.write(bytes(1 << 16))
    except OSError as error:
        if error.errno != errno.ENOSPC:
            raise
