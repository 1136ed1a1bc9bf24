"""Machines for the launcher: each has its own network, processes, name, home and /run.

They are joined to each other and to nothing else. Since a machine sees only its own processes, the
launcher's `ray stop` can reach no other, and all of them end with the machine.
"""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

from tests.processes import missing, wait_until

ADDRESSES = {"laptop": "192.0.2.1", "head": "192.0.2.10", "worker": "192.0.2.11"}
USER, KEY = "trainer", ".ssh/raydata-feed"
SSHD = "/usr/sbin/sshd"
_UNSHARE = ["unshare", "--net", "--pid", "--uts", "--mount-proc", "--fork", "--kill-child"]
_PASSED_ON = ("PYTHONPATH", "RAY_worker_niceness", "OMP_NUM_THREADS")


def require_machines():
    if (
        sys.platform != "linux"
        or subprocess.run([*_UNSHARE, "true"], capture_output=True).returncode
    ):
        missing("making namespaces needs root on Linux")
    if lacking := [tool for tool in (SSHD, "ssh", "rsync", "ip") if not shutil.which(tool)]:
        missing(f"{', '.join(lacking)} must be installed")


class Machine:
    def __init__(self, name, folder):
        self.name, self.home = name, folder / name
        (self.home / ".ssh").mkdir(parents=True)
        self.environment = {
            "HOME": str(self.home),
            "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
            "TMPDIR": "/run/tmp",
            "RAY_USAGE_STATS_ENABLED": "0",
            "AWS_EC2_METADATA_DISABLED": "true",
            **{name: os.environ[name] for name in _PASSED_ON if name in os.environ},
        }
        exports = [f"export {name}={shlex.quote(text)}" for name, text in self.environment.items()]
        files = {
            ".bashrc": exports,
            "hosts": ["127.0.0.1 localhost", *(f"{ip} {host}" for host, ip in ADDRESSES.items())],
            "passwd": [
                f"{USER}:*:0:0::{self.home}:/bin/bash",
                "sshd:*:99:99::/run/sshd:/bin/false",
            ],
            "resolv.conf": [],
        }
        for file, lines in files.items():
            (self.home / file).write_text("".join(f"{line}\n" for line in lines))
        # The first process lasts until its input is closed, as it is if the test is killed.
        start = f"""set -e
            hostname {name}; ip link set lo up
            mount -t tmpfs none /run; mkdir /run/sshd /run/tmp
            for file in hosts passwd resolv.conf; do mount --bind $file /etc/$file; done
            echo up; cat
        """
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = psutil.Popen([*_UNSHARE, "bash", "-c", start], cwd=self.home, **pipes)
        assert self._process.stdout.readline() == b"up\n"
        self.pid = self._process.children()[0].pid

    def run(self, command, timeout=200):
        """The output of a shell command, which must succeed."""
        with open(
            self.home / "output", "w+"
        ) as output:  # What it leaves running holds a pipe open.
            status = subprocess.run(
                ["nsenter", "--all", f"--target={self.pid}", "bash", "-ec", f"cd; {command}"],
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=timeout,
            ).returncode
        text = (self.home / "output").read_text(errors="replace")
        assert status == 0, text
        return text

    def close(self):
        self._process.communicate()
        wait_until(lambda: not psutil.pid_exists(self.pid))


def join(laptop, *servers):
    """On one network, with an ssh server on each that takes the laptop's key."""
    laptop.run(
        f"ip link add lan type bridge; ip address add {ADDRESSES['laptop']}/24 dev lan; "
        f"ip link set lan up; ssh-keygen -q -t ed25519 -N '' -f {KEY}"
    )
    for server in servers:
        ends = [
            server.name,
            "netns",
            laptop.pid,
            "type",
            "veth",
            "peer",
            "lan",
            "netns",
            server.pid,
        ]
        subprocess.run(["ip", "link", "add", *map(str, ends)], check=True)
        laptop.run(f"ip link set {server.name} master lan up")
        shutil.copy(laptop.home / f"{KEY}.pub", server.home / ".ssh/authorized_keys")
        server.run(
            f"ip address add {ADDRESSES[server.name]}/24 dev lan; ip link set lan up; "
            f"ssh-keygen -q -t ed25519 -N '' -f host_key; {SSHD} -f /dev/null -h ~/host_key "
            "-o StrictModes=no -o PidFile=none"
        )
