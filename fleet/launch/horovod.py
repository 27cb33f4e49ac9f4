"""The launch layer for programs that are written for horovodrun."""

import os
import sys

from fleet.launch import layer_runtime
from fleet.model.layers import Option

_SAME_NAME = (
    "cache-capacity", "num-nccl-streams", "thread-affinity", "log-level", "autotune-warmup-samples",
    "autotune-steps-per-sample", "autotune-bayes-opt-max-samples", "autotune-gaussian-process-noise",
)  # fmt: skip
_VALUES = {
    **{name: name.upper().replace("-", "_") for name in _SAME_NAME},
    "fusion-threshold-mb": "FUSION_THRESHOLD",
    "cycle-time-ms": "CYCLE_TIME",
    "autotune-log-file": "AUTOTUNE_LOG",
    "timeline-filename": "TIMELINE",
    "stall-check-warning-time-seconds": "STALL_CHECK_TIME_SECONDS",
    "stall-check-shutdown-time-seconds": "STALL_SHUTDOWN_TIME_SECONDS",
}
_NEGATABLE = (
    "hierarchical-allreduce", "hierarchical-allgather", "torus-allreduce", "autotune", "timeline-mark-cycles",
    "mpi-threads-disable",
)  # fmt: skip
_SWITCHES = {
    **{name: (name.upper().replace("-", "_"), "1") for name in _NEGATABLE},
    **{f"no-{name}": (name.upper().replace("-", "_"), "0") for name in _NEGATABLE},
    "no-stall-check": ("STALL_CHECK_DISABLE", "1"),
    "stall-check": ("STALL_CHECK_DISABLE", "0"),
    **dict.fromkeys(("log-without-timestamp", "log-hide-timestamp"), ("LOG_HIDE_TIME", "1")),
    **dict.fromkeys(("log-with-timestamp", "no-log-hide-timestamp"), ("LOG_HIDE_TIME", "0")),
}


def main() -> None:
    line = layer_runtime.begin(sys.argv[1:])
    options = [option for option in line.options if option.name != "autohorovod"]
    direct = options != line.options and os.environ["WORLD_SIZE"] == "1"
    if direct:
        layer_runtime.say(
            f"with --autohorovod and one rank, the {'Trial' if line.trial else 'command'} runs directly, with no MPI"
        )
    if line.trial:
        layer_runtime.ignore(options)
        if not direct:
            layer_runtime.say("the Trial runs on DDP rather than Horovod")
    else:
        for option in options:
            _honour(option)
    if direct or line.trial:
        layer_runtime.run(line)
    else:
        from fleet.launch import mpi

        mpi.run(line.command)


def _honour(option: Option) -> None:
    if option.name in _VALUES:
        value = option.value or layer_runtime.refuse(f"{option.written} needs a value")
        if option.name == "fusion-threshold-mb":
            if not value.isdecimal():
                layer_runtime.refuse(f"{option.written} takes a whole number, not {value}")
            value = str(int(value) << 20)
        os.environ[f"HOROVOD_{_VALUES[option.name]}"] = value
    elif option.name in _SWITCHES:
        name, value = _SWITCHES[option.name]
        os.environ[f"HOROVOD_{name}"] = value
    elif option.name == "tcp":
        os.environ["NCCL_IB_DISABLE"] = "1"
    elif option.name in ("network-interface", "network-interfaces"):
        value = option.value or layer_runtime.refuse(f"{option.written} needs a value")
        os.environ.update(GLOO_SOCKET_IFNAME=value, NCCL_SOCKET_IFNAME=value)
    elif option.name != "mpi":
        layer_runtime.ignore([option])


if __name__ == "__main__":
    main()
