"""Boots the guest and runs commands in it. It has no network device, and its disk forgets everything at the end."""

import base64
import json
import os
import shlex
import socket
import subprocess
import tempfile
import textwrap
import time
from pathlib import Path

from tests.harness.processes import Process, program, until
from tests.systemd import image

PATIENCE_S = 900
"""Without KVM, the guest is ten or twenty times slower than its host."""

_FOR_EMULATION = "mitigations=off norandmaps tsc=reliable clocksource=tsc init_on_alloc=0"
"""With libraries at the same addresses in every process, for one, QEMU translates their code only once."""


class Guest:
    def __init__(self, folder, files):
        """`files` is a tar archive, which the guest sees as /dev/vdb."""
        built = image.built()
        self._sockets = tempfile.TemporaryDirectory()  # A test's own folder can be too long for a socket's path.
        self._address = Path(self._sockets.name, "agent")
        # Some virtual machines have a /dev/kvm without the processor's support, in which a stock kernel hangs.
        has_kvm = os.access("/dev/kvm", os.W_OK) and {"vmx", "svm"} & set(Path("/proc/cpuinfo").read_text().split())
        # Emulated processors spend much of their time waiting for each other, so there is one, of a simple kind.
        processors = "-accel kvm -cpu host -smp 2" if has_kvm else "-accel tcg -cpu Westmere -smp 1"
        command = [
            *(program("qemu-system-x86_64"), "-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"),
            *(*processors.split(), "-m", "5G", "-serial", "stdio"),
            *("-kernel", built / "kernel", "-initrd", built / "initrd"),
            *("-append", f"root=/dev/vda rw console=ttyS0 panic=-1 {_FOR_EMULATION}"),
            *("-drive", f"file={built / 'disk'},if=virtio,format=raw,snapshot=on"),
            *("-drive", f"file={files},if=virtio,format=raw,readonly=on"),
            *("-chardev", f"socket,id=agent,path={self._address},server=on,wait=off", "-device", "virtio-serial"),
            *("-device", "virtserialport,chardev=agent,name=org.qemu.guest_agent.0"),
        ]
        self._qemu = Process(command, folder / "console.log")
        self._socket = socket.socket(socket.AF_UNIX)
        self._replies = self._socket.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._qemu.kill()
        self._replies.close()
        self._socket.close()
        self._sockets.cleanup()

    def boot(self):
        self._qemu.start()
        self._qemu.wait_until(lambda: self._socket.connect_ex(str(self._address)) == 0, "QEMU")
        self._socket.settimeout(PATIENCE_S)
        self.run("systemctl is-system-running --wait", check=False)

    def run(self, script, *, check=True):
        """Run it with bash as root, and return the finished process. It stops at the first command that fails."""
        arguments = ["-ec", textwrap.dedent(script)]
        pid = self._ask("guest-exec", {"path": "/bin/bash", "arg": arguments, "capture-output": True})["pid"]
        began = time.monotonic()
        while not (status := self._ask("guest-exec-status", {"pid": pid}))["exited"]:
            waited_s = time.monotonic() - began
            assert waited_s < PATIENCE_S, f"gave up waiting for {script}"
            time.sleep(min(0.1 + waited_s / 4, 2))  # Each question costs the guest a line in its journal.
        out, err = (base64.b64decode(status.get(key, "")).decode(errors="replace") for key in ("out-data", "err-data"))
        done = subprocess.CompletedProcess(script, status.get("exitcode", -1), out, err)
        assert not (check and done.returncode), f"{script}\nexit code {done.returncode}\n{out[-4000:]}\n{err[-4000:]}"
        return done

    def output(self, script):
        return self.run(script).stdout.strip()

    def write(self, path, text):
        encoded = base64.b64encode(textwrap.dedent(text).encode()).decode()
        self.run(f"mkdir -p {shlex.quote(os.path.dirname(path))}; echo {encoded} | base64 -d > {shlex.quote(path)}")

    def wait_for(self, command):
        """Wait, inside the guest, until the command succeeds."""
        self.run(f"until {command}; do sleep 1; done")

    def until(self, condition, what):
        return until(condition, what, PATIENCE_S)

    def _ask(self, command, arguments):
        self._socket.sendall(json.dumps({"execute": command, "arguments": arguments}).encode() + b"\n")
        reply = json.loads(self._replies.readline() or "{}")
        assert "return" in reply, f"{reply}\n{self._qemu.output()[-3000:]}"
        return reply["return"]
