"""A cluster on one machine: each host has namespaces of its own, and runs a real sshd.

It is awkward on purpose. The hosts' interfaces have different names, each has a docker0 with the
same address, and each host's own name resolves to 127.0.1.1. /mnt is a private disk that holds
the home directory, and hvdlaunch's own source is hidden. /tmp is shared.

The launcher's machine, `head`, holds the bridge. Nothing has a default route, so no packet can
leave. Everything ends when the pipes to the namespaces' first processes close.
"""

import os
import subprocess
from pathlib import Path
from shlex import quote

import hvdlaunch
from tests.support import needs
from tests.support.launching import TAG, Site, wait_until

SUBNET = "10.213.0"
HOME = "/mnt/home"
_INTERFACES = ("eth0", "ens5", "enp3s0")
_DOCKER = """ip link add docker0 type veth peer docker-peer
ip address add 172.17.0.1/16 dev docker0
ip link set docker0 up; ip link set docker-peer up
"""
_HOLD = ["bash", "-c", "echo up; read -r _"]


def _run(*command, **options):
    env = {**os.environ, "PATH": needs.SYSTEM_PATH}
    done = subprocess.run(command, capture_output=True, text=True, env=env, **options)
    assert done.returncode == 0, f"{command}: {done.stderr}"
    return done.stdout


class Machine:
    def __init__(self, name, number, folder, awkward):
        self.name = name
        self.address = f"{SUBNET}.{number}"
        self.interface = "eth0"
        if awkward:
            self.interface = (
                "br0" if name == "head" else _INTERFACES[(number - 2) % len(_INTERFACES)]
            )
        self.folder = folder / name
        self.disk = self.folder / "disk"
        self.home = self.disk / "home"
        (self.home / ".ssh").mkdir(parents=True)
        own_pids = [] if name == "head" else ["--pid", "--fork", "--kill-child", "--mount-proc"]
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--uts", "--mount", *own_pids, *_HOLD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        if not self._holder.stdout.readline():
            needs.lacking("permission to make namespaces")
        self.pid = self._holder.pid
        if own_pids:
            self.pid = int(Path(f"/proc/{self.pid}/task/{self.pid}/children").read_text())
        self.enter = ["nsenter", f"--target={self.pid}", "--net", "--uts", "--mount"]
        self.enter += ["--pid"] if own_pids else []

    def shell(self, script):
        return _run(*self.enter, "sh", "-ec", script)

    def holds(self, pid):
        return os.readlink(f"/proc/{pid}/ns/net") == os.readlink(f"/proc/{self.pid}/ns/net")

    def close(self):
        self._holder.communicate()


class Cluster:
    def __init__(self, folder, names=("a", "b", "c"), awkward=True):
        """Other launchers cannot cope with an awkward cluster."""
        self._awkward = awkward
        if os.geteuid():
            needs.lacking("root, to make network namespaces")
        for name in ("sshd", "ssh", "ip", "nft", "tcsh", "unshare", "nsenter"):
            needs.program(name)
        self.folder = Path(folder)
        self.head = Machine("head", 1, self.folder, awkward)
        self.hosts = {
            name: Machine(name, n, self.folder, awkward) for n, name in enumerate(names, 2)
        }
        self.key = self.head.home / ".ssh" / "id_ed25519"
        self.authorized_keys = self.folder / "authorized_keys"
        self.host_key = self.folder / "host_key"
        self.authority = self.folder / "authority"
        for key in (self.key, self.host_key, self.authority):
            self.make_key(key)
        for machine in (self.head, *self.hosts.values()):
            self._furnish(machine)
        bridge = self.head.interface
        self.head.shell(
            f"ip link add {bridge} type bridge\n"
            f"ip address add {self.head.address}/24 dev {bridge}\n"
            f"ip link set {bridge} up"
        )
        self.reset()
        for machine in self.hosts.values():
            self._connect(machine)
        for machine in self.hosts.values():
            wait_until((machine.folder / "sshd.pid").exists, 20, "sshd")
        # `void` answers no ARP request. `silent` seems to exist, and every packet to it vanishes.
        self.head.shell(f"ip neighbour add {SUBNET}.251 lladdr 02:00:00:00:00:01 dev {bridge}")

    def __getitem__(self, name):
        return self.hosts[name]

    def site(self, folder, **options):
        options = {"hosts": "a:2,b:2", **options}
        return Site(folder, self.head.enter, {"HOME": HOME, **options.pop("env", {})}, **options)

    def make_key(self, path, passphrase=""):
        _run("ssh-keygen", "-q", "-t", "ed25519", "-N", passphrase, "-f", path)
        return Path(f"{path}.pub").read_text()

    def reset(self):
        """Undo what a test did to the logins."""
        public = Path(f"{self.host_key}.pub").read_text()
        self.ssh_file(
            "known_hosts", "".join(f"{name} {public}" for name in [*self.hosts, "silent"])
        )
        self.ssh_file("config", "")
        self.authorized_keys.write_text(Path(f"{self.key}.pub").read_text())
        for machine in self.hosts.values():
            for name in (".bashrc", ".bash_profile", ".cshrc"):
                (machine.home / name).write_text("")

    def ssh_file(self, name, text):
        (self.head.home / ".ssh" / name).write_text(text)

    def close(self):
        for machine in (*self.hosts.values(), self.head):
            machine.close()

    def _furnish(self, machine):
        others = [each for each in (self.head, *self.hosts.values()) if each is not machine]
        own = "127.0.1.1" if self._awkward else machine.address
        hosts = ["127.0.0.1 localhost", f"{own} {machine.name}"]
        hosts += [f"{each.address} {each.name}" for each in others]
        hosts += [f"{SUBNET}.250 void", f"{SUBNET}.251 silent"]
        accounts = [f"root:*:0:0::{HOME}:/bin/bash", f"csh:*:0:0::{HOME}:{needs.program('tcsh')}"]
        accounts += Path("/etc/passwd").read_text().splitlines()[1:]
        files = {"hosts": hosts, "passwd": accounts, "nsswitch.conf": ["hosts: files"]}
        script = [f"hostname {machine.name}", "ip link set lo up"]
        for name, lines in files.items():
            (machine.folder / name).write_text("\n".join(lines) + "\n")
            script.append(f"mount --bind {quote(str(machine.folder / name))} /etc/{name}")
        script.append(f"mount --bind {quote(str(machine.disk))} /mnt")
        script.append("[ ! -d /etc/profile.d ] || mount -t tmpfs none /etc/profile.d")
        if machine is not self.head:
            script.append(f"mount -t tmpfs none {quote(hvdlaunch.__path__[0])}")
        machine.shell("\n".join(script))

    def _connect(self, machine):
        self.head.shell(
            f"ip link add to-{machine.name} type veth "
            f"peer {machine.interface} netns {machine.pid}\n"
            f"ip link set to-{machine.name} master {self.head.interface} up"
        )
        (machine.folder / "banner").write_text("Authorised use only.\n")
        settings = {
            "HostKey": self.host_key,
            "AuthorizedKeysFile": self.authorized_keys,
            "TrustedUserCAKeys": f"{self.authority}.pub",
            "PidFile": machine.folder / "sshd.pid",
            "Banner": machine.folder / "banner",
            "SetEnv": "=".join(TAG),
            "StrictModes": "no",
            "UsePAM": "no",
            "Port": "22\nPort 2222",
        }
        config = machine.folder / "sshd_config"
        config.write_text("".join(f"{name} {value}\n" for name, value in settings.items()))
        machine.shell(
            f"ip address add {machine.address}/24 dev {machine.interface}\n"
            f"ip link set {machine.interface} up\n"
            f"{_DOCKER * self._awkward}"
            "mkdir -p /run/sshd\n"
            f"{needs.program('sshd')} -f {quote(str(config))} -E {quote(str(config))}.log"
        )
