"""`--debug-rank`: pass what is typed here to that rank."""

from __future__ import annotations

import contextlib
import os
import select
import threading
from collections.abc import Iterator

from hvdlaunch.launcher.cluster.cluster import Cluster
from hvdlaunch.launcher.plan.model import LaunchPlan
from hvdlaunch.shared.protocol.orders import Input


@contextlib.contextmanager
def forwarding(cluster: Cluster, plan: LaunchPlan) -> Iterator[None]:
    over = threading.Event()

    def forward(host: str) -> None:
        data = b"\n"
        while data and not over.is_set():
            try:
                if not select.select([0], [], [], 0.1)[0]:
                    continue
                data = os.read(0, 1 << 16)
            except OSError:
                data = b""
            cluster.send(host, Input(data))

    if plan.spec.debug_rank is not None:
        host = plan.ranks[plan.spec.debug_rank].host
        threading.Thread(target=forward, args=(host,), daemon=True).start()
    try:
        yield
    finally:
        over.set()
