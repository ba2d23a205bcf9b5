"""Reach a host wherever `ssh HOST` does: through Fabric where it can, else the system's ssh."""

from __future__ import annotations

import importlib.util
import os
import random
import re
import shlex
import socket
import time
from collections.abc import Iterator

from hvdlaunch.errors import HostError
from hvdlaunch.launcher.spec.model import HostSpec
from hvdlaunch.launcher.transport.bootstrap import NoShell, quoted_lines
from hvdlaunch.launcher.transport.pipe import SHELL, Pipe, ProcessPipe
from hvdlaunch.launcher.transport.sshconfig import Route, direct_route, resolve, ssh_options

_OPTIONS = (
    "BatchMode=yes",
    "ClearAllForwardings=yes",
    "ControlMaster=no",  # A master that is already open is still used.
    "ForwardX11=no",
    "RemoteCommand=none",
    "RequestTTY=no",
)
# sshd drops connections at random while many are logging in, as they do on a jump host.
_DROPPED_BY_SSHD = re.compile(r"(kex|ssh)_exchange_identification")
_CAUSES = (
    ("REVOKED", "its host key is revoked", "ask the host's administrator"),
    (
        "IDENTIFICATION HAS CHANGED|has changed and you have",
        "its host key has changed",
        "if the host was reinstalled, `{ssh}` shows how to replace the key",
    ),
    ("Host key verification failed", "its host key is not known", "run `{ssh}` once and accept it"),
    (
        "Permission denied|Too many authentication",
        "the login was refused, or needs a password or a passphrase",
        "make `{ssh}` work without a prompt, with `ssh-copy-id` and `ssh-add`",
    ),
    (
        "Could not resolve|Name or service not known",
        "its name does not resolve",
        "check the spelling",
    ),
    ("Connection refused", "it refuses SSH connections", "check the port, and that sshd runs"),
    ("No route to|unreachable", "there is no route to it", "check that it is up, and any VPN"),
)


class Ssh:
    def __init__(self, host: HostSpec) -> None:
        self._host = host
        self._failure: NoShell | None = None

    def pipes(self, deadline: float) -> Iterator[Pipe]:
        settings = resolve(self._host, max(0.1, deadline - time.monotonic()))
        # A launcher that was sent to a head has no libraries.
        if importlib.util.find_spec("fabric") and (route := direct_route(settings)):
            yield from self._fabric(route, deadline)
        for attempt in range(8):
            if time.monotonic() >= deadline:
                return
            yield self._system_ssh()
            if not (self._failure and _DROPPED_BY_SSHD.search(self._failure.output)):
                return
            if re.search("|".join(pattern for pattern, _, _ in _CAUSES), self._failure.output):
                return
            time.sleep(random.uniform(0.05, 0.2) * (attempt + 1))

    def failed(self, failure: NoShell) -> None:
        self._failure = failure

    def explain(self, seconds: float) -> HostError:
        output = self._failure.output if self._failure else ""
        ssh = "ssh HOST"
        if self._host.user or self._host.port or self._host.key:
            ssh = shlex.join(["ssh", *ssh_options(self._host)[:-2], "HOST"])
        for pattern, cause, fix in _CAUSES:
            if re.search(pattern, output):
                return HostError(cause, fix.format(ssh=ssh))
        if not self._failure or self._failure.timed_out:
            return HostError(
                f"no answer within {seconds:g} s{quoted_lines(output)}",
                f"check that it is up and that `{ssh} true` returns; if logins are slow there, "
                "raise --connect-timeout",
            )
        return HostError(f"the login failed{quoted_lines(output)}", f"make `{ssh} true` work")

    def _fabric(self, route: Route, deadline: float) -> Iterator[Pipe]:
        try:  # first, so that sshd gets ready while Fabric is imported
            seconds = max(0.1, deadline - time.monotonic())
            connection = socket.create_connection((route.address, route.port), seconds)
        except (OSError, UnicodeError):
            return
        from hvdlaunch.launcher.transport.fabricpipe import open_fabric

        if pipe := open_fabric(route, connection, deadline):
            yield pipe

    def _system_ssh(self) -> Pipe:
        # BatchMode does not reach the ssh that a ProxyJump starts, so shut off its dialogs too.
        hidden = ("DISPLAY", "WAYLAND_DISPLAY", "SSH_ASKPASS")
        env = {name: value for name, value in os.environ.items() if name not in hidden}
        options = [argument for option in _OPTIONS for argument in ("-o", option)]
        command = ["ssh", *options, *ssh_options(self._host), SHELL]
        return ProcessPipe(command, {**env, "SSH_ASKPASS_REQUIRE": "never"})
