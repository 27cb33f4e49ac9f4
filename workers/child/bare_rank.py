"""A forked rank in a job's own Python, where torch is installed and Fleet's library cannot run.

It behaves as `python SCRIPT` would, so an error reaches the worker as a traceback and an exit code.
"""

import os
import sys
from typing import Any, NoReturn

from fleet.system import interpreter, processes, sigterms
from workers.child import forks, startup

_OUR_PACKAGES = ("fleet", "workers")

prepare_forks = forks.prepare


def run_forked(request: dict[str, Any]) -> NoReturn:
    if "store" in request:
        forks.host_store(**request["store"])
    forks.look_new(request["threads"])
    startup.install()
    sigterms.install()
    for name in [name for name in sys.modules if name.partition(".")[0] in _OUR_PACKAGES]:
        del sys.modules[name]
    interpreter.prepare_main(request["python"])
    forks.end(_run(request["python"]))


def _run(program: dict[str, Any]) -> int:
    try:
        interpreter.run(program)
    except SystemExit as stop:
        return forks.exit_code(stop)
    except BaseException as error:
        ours, frames = tuple(os.path.join(processes.INSTALL_ROOT, f"{n}/") for n in _OUR_PACKAGES), error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename.startswith(ours):
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        return 1
    return 0
