"""Ask OpenSSH what it would do for a host, and decide whether Paramiko can do the same."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from typing import NamedTuple

from hvdlaunch.errors import HostError
from hvdlaunch.launcher.spec.model import HostSpec

# Settings that Paramiko ignores or gets wrong, each with the values that mean "not in use".
_PLAIN = {
    "proxyjump": ("none",),
    "proxycommand": ("none",),
    "controlpath": ("none",),
    "certificatefile": (),
    "identityagent": ("SSH_AUTH_SOCK",),
    "pkcs11provider": ("none",),
    "forwardagent": ("no",),
    "bindaddress": (),
    "bindinterface": (),
    "knownhostscommand": ("none",),
    "revokedhostkeys": ("none",),
    "setenv": (),
    "addressfamily": ("any",),
    "canonicalizehostname": ("false",),
    "pubkeyauthentication": ("true", "yes"),
    "checkhostip": ("no",),
}


class Route(NamedTuple):
    """A direct connection with ordinary keys."""

    address: str
    port: int
    user: str
    identities: list[str]
    use_agent: bool
    host_keys: list[tuple[str, str]]
    """The type and the base64 of each key that is known for the host."""


def ssh_options(host: HostSpec) -> list[str]:
    """Return the host's own settings as options for ssh, ending with its name."""
    options = ["-l", host.user] if host.user else []
    options += ["-p", str(host.port)] if host.port else []
    options += ["-i", os.path.expanduser(host.key)] if host.key else []
    return [*options, "--", host.name]


def resolve(host: HostSpec, seconds: float) -> dict[str, list[str]]:
    """Return the output of `ssh -G`, which has followed every Include and Match."""
    if not shutil.which("ssh"):
        raise HostError("this machine has no `ssh`", "install the OpenSSH client")
    if host.key and not os.path.isfile(os.path.expanduser(host.key)):
        raise HostError(f"the key {host.key} does not exist on this machine", "correct its path")
    try:
        done = _run(["ssh", "-G", *ssh_options(host)], seconds)
    except subprocess.TimeoutExpired:
        raise HostError("`ssh -G` hangs", "check the `Match exec` lines of ~/.ssh/config") from None
    if done.returncode:
        raise HostError(f"ssh rejects its settings: {done.stderr.strip()}", "correct ~/.ssh/config")
    settings: dict[str, list[str]] = {}
    for line in done.stdout.splitlines():
        name, _, value = line.partition(" ")
        settings.setdefault(name, []).append(value)
    return settings


def direct_route(settings: dict[str, list[str]]) -> Route | None:
    """Return a route, or None if only the system's ssh can follow the user's settings."""
    if any(name in settings and settings[name][0] not in plain for name, plain in _PLAIN.items()):
        return None
    address, port = settings["hostname"][0], int(settings["port"][0])
    name = settings.get("hostkeyalias", [address if port == 22 else f"[{address}]:{port}"])[0]
    lists = settings.get("userknownhostsfile", []) + settings.get("globalknownhostsfile", [])
    host_keys = _known_keys(name, [os.path.expanduser(path) for path in " ".join(lists).split()])
    if not host_keys:
        return None
    identities = filter(os.path.isfile, map(os.path.expanduser, settings.get("identityfile", [])))
    use_agent = settings.get("identitiesonly") != ["yes"]
    return Route(address, port, settings["user"][0], list(identities), use_agent, host_keys)


def _known_keys(name: str, paths: list[str]) -> list[tuple[str, str]]:
    """Return the host's known keys, or none if an entry has a marker, which needs the system's ssh.

    OpenSSH does the matching, of hashes and wildcards too.
    """
    keys = []
    for path in filter(os.path.isfile, paths):
        try:
            found = _run(["ssh-keygen", "-F", name, "-f", path], 5).stdout
        except (OSError, subprocess.TimeoutExpired):
            return []
        if re.search(r"^\s*@", found, re.MULTILINE):
            return []
        keys += re.findall(r"^[^#\s]+\s+(\S+)\s+(\S+)", found, re.MULTILINE)
    return keys


def _run(command: list[str], seconds: float) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="surrogateescape",
        timeout=seconds,
        start_new_session=True,
        check=False,
    )
