"""A stand-in for NVML's library. Its cards' states are in files, so a test or a rank can change them under a worker."""

import json
import os
from pathlib import Path
from types import SimpleNamespace as Fields

_SOUND = {"name": "NVIDIA A100-SXM4-80GB", "ecc": 0, "xids": [], "links": [1, 1, 0], "processes": [], "slices": 0}

# This takes pynvml's place on a worker's path. It is the real module, with the stand-in's functions.
_MODULE = """
import importlib.machinery, os, runpy, sys
real = importlib.machinery.PathFinder.find_spec("pynvml", [entry for entry in sys.path if entry != {folder!r}])
exec(real.loader.get_code("pynvml"))
globals().update(runpy.run_path({file!r})["Nvml"]({folder!r}).functions())
"""


class Nvml:
    def __init__(self, folder, count=0):
        self.folder = Path(folder)
        self.variables = {"PYTHONPATH": str(folder)}
        if count:
            self.folder.mkdir(parents=True)
            (self.folder / "pynvml.py").write_text(_MODULE.format(folder=str(folder), file=__file__))
        for position in range(count):
            (self.folder / f"card{position}").write_text(json.dumps(_SOUND))

    def set(self, position, **changes):
        (temporary := self.folder / "new").write_text(json.dumps({**self._card(position), **changes}))
        os.replace(temporary, self.folder / f"card{position}")

    def functions(self):
        """A GPU's handle is its position, and a slice's is a pair of numbers."""
        import pynvml

        card = self._card

        def unless(code, answer=None):
            if code:
                raise pynvml.NVMLError(code)
            return answer

        def register(gpu, _, events):
            events.gpu, events.read = gpu, len(card(gpu)["xids"])

        def wait(events, _):
            new = card(events.gpu)["xids"][events.read :]
            unless(not new and pynvml.NVML_ERROR_TIMEOUT)
            events.read += 1
            return Fields(eventData=new[0])

        def link_state(gpu, link):
            unless(link >= len(_SOUND["links"]) and pynvml.NVML_ERROR_INVALID_ARGUMENT)
            return card(gpu)["links"][link]

        def whole(handle):
            return handle[0] if isinstance(handle, tuple) else handle

        return {
            "nvmlInit": lambda: unless(card(0).get("init_error")),
            "nvmlShutdown": lambda: None,
            "nvmlErrorString": lambda code: f"error {code}",
            "nvmlDeviceGetCount": lambda: len(list(self.folder.glob("card*"))),
            "nvmlDeviceGetHandleByIndex": lambda index: index,
            "nvmlDeviceGetHandleByUUID": lambda uuid: tuple(map(int, uuid.split("-")[1:])),
            "nvmlDeviceGetUUID": lambda h: f"GPU-{h}abc" if h == whole(h) else f"MIG-{h[0]}-{h[1]}",
            "nvmlDeviceGetName": lambda h: card(whole(h))["name"] + ("" if h == whole(h) else " MIG 1g.10gb"),
            "nvmlDeviceGetMigMode": lambda gpu: [int(card(gpu)["slices"] > 0)] * 2,
            "nvmlDeviceGetMaxMigDeviceCount": lambda gpu: 7,
            "nvmlDeviceGetMigDeviceHandleByIndex": lambda gpu, index: unless(
                index >= card(gpu)["slices"] and pynvml.NVML_ERROR_NOT_FOUND, (gpu, index)
            ),
            "nvmlDeviceGetDeviceHandleFromMigDeviceHandle": whole,
            "nvmlDeviceGetTotalEccErrors": lambda gpu, *_: unless(card(gpu).get("ecc_error"), card(gpu)["ecc"]),
            "nvmlDeviceGetRemappedRows": lambda gpu: (0, 0, *map(card(gpu).get, ("remap_pending", "remap_failed"))),
            "nvmlDeviceGetRetiredPagesPendingStatus": lambda gpu: unless(pynvml.NVML_ERROR_NOT_SUPPORTED),
            "nvmlDeviceGetNvLinkState": link_state,
            "nvmlEventSetCreate": Fields,
            "nvmlDeviceRegisterEvents": register,
            "nvmlEventSetWait": wait,
            "nvmlDeviceGetComputeRunningProcesses": lambda h: [Fields(pid=pid) for pid in card(whole(h))["processes"]],
            "nvmlDeviceGetMemoryInfo": lambda _: Fields(used=10, total=40),
            "nvmlDeviceGetUtilizationRates": lambda _: Fields(gpu=75),
        }

    def _card(self, position):
        return json.loads((self.folder / f"card{position}").read_text())
