"""A real Slurm of four nodes, all on this machine, in a network namespace of their own. It needs root."""

import contextlib
import ctypes
import os
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.harness import Process, until
from tests.harness.processes import program

NODES = ("n1", "n2", "n3", "n4")
_NEW_NETWORK = 0x40000000

_NETWORK = """\
link set lo up
link add name veth0 type veth peer name veth1
addr add 192.0.2.1/24 dev veth0
link set veth0 up
link set veth1 up
"""
_CONF = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
SlurmdParameters=config_overrides
DefMemPerCPU=512
GresTypes=gpu
ReturnToService=2
KillWait=90
{nodes}
PartitionName=main Nodes=ALL Default=YES MaxTime=INFINITE State=UP
"""


@contextlib.contextmanager
def private_network():
    """This thread, and all that it starts, have only loopback and an address that leads nowhere, which Slurm needs."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/thread-self/ns/net") as original:
        assert libc.unshare(_NEW_NETWORK) == 0, f"these tests need root: {os.strerror(ctypes.get_errno())}"
        try:
            subprocess.run([program("ip"), "-batch", "-"], input=_NETWORK, text=True, check=True)
            yield
        finally:
            assert libc.setns(original.fileno(), _NEW_NETWORK) == 0


class Slurm(contextlib.ExitStack):
    """Each node has 8 CPUs, 16 GiB and 4 stand-ins for GPUs."""

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            stack.enter_context(private_network())
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
            self.folder.chmod(0o755)
            self.conf = self.folder / "slurm.conf"
            self._write_files()
            munge = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
            options = [f"--{option}={self.folder}/munge.{name}" for option, name in munge.items()]
            self._start(stack, "munge", "munged", "--foreground", "--force", *options)
            until((self.folder / "munge.socket").exists, "munged")
            self._start(stack, "slurmctld", "slurmctld", "-D", "-c")
            for name in NODES:
                self._start(stack, name, "slurmd", "-D", "-N", name)
            until(lambda: self.ask("sinfo", "-h", "-N", "-o", "%T").split() == ["idle"] * len(NODES), "Slurm's nodes")
            self.push(stack.pop_all())
        return self

    def ask(self, *command):
        done = subprocess.run(list(map(str, command)), env=self._env, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, f"{command}: {done.stderr}"
        return done.stdout.strip()

    def jobs(self):
        return self.ask("squeue", "-h", "-o", "%A").split()

    def clear(self):
        for job_id in self.jobs():
            subprocess.run(["scancel", job_id], env=self._env, capture_output=True)
        until(lambda: not self.jobs(), "Slurm's jobs to end", 150)

    @property
    def _env(self):
        return {**os.environ, "SLURM_CONF": str(self.conf)}

    def _write_files(self):
        nodes = (
            f"NodeName={name} NodeAddr=127.0.0.1 NodeHostname={name} Port={7001 + n} CPUs=8 RealMemory=16384 Gres=gpu:4"
            for n, name in enumerate(NODES)
        )
        host = socket.gethostname().partition(".")[0]
        self.conf.write_text(_CONF.format(host=host, folder=self.folder, nodes="\n".join(nodes)))
        for number in range(4):
            (self.folder / f"card{number}").symlink_to("/dev/null")
        (self.folder / "gres.conf").write_text(f"Name=gpu File={self.folder}/card[0-3]\n")
        (self.folder / "munge.key").write_bytes(os.urandom(128))
        (self.folder / "munge.key").chmod(0o600)

    def _start(self, stack, name, executable, *arguments):
        stack.callback(Process([program(executable), *arguments], self.folder / f"{name}.log", self._env).start().stop)
