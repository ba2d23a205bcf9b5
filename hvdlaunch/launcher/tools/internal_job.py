"""Run one of our own programs as a job: no run directory, and results as lines of JSON."""

from __future__ import annotations

import json
from typing import Any

from hvdlaunch.launcher.attempt.attempt import Attempt
from hvdlaunch.launcher.attempt.diagnosis import diagnose
from hvdlaunch.launcher.attempt.events import Outcome
from hvdlaunch.launcher.attempt.output import RankOutput
from hvdlaunch.launcher.checks.preflight import enforce, preflight
from hvdlaunch.launcher.cluster.cluster import Cluster
from hvdlaunch.launcher.console import Console
from hvdlaunch.launcher.plan.model import LaunchPlan, RunIdentity
from hvdlaunch.launcher.prepare.survey import prepare
from hvdlaunch.launcher.spec.model import JobSpec
from hvdlaunch.shared.protocol.wire import Message

Results = dict[int, list[dict[str, Any]]]
NO_RUN = RunIdentity("errand", ".")


def run_errand(
    spec: JobSpec, console: Console | None, together: bool = True
) -> tuple[Outcome, Results]:
    """The ranks' other output goes to `console`. Unless `together`, they need no network."""
    with Cluster() as cluster:
        plan = prepare(cluster, spec, NO_RUN, together)
        enforce(preflight(plan), ())
        return attempt_errand(cluster, plan, console)


def attempt_errand(
    cluster: Cluster, plan: LaunchPlan, console: Console | None
) -> tuple[Outcome, Results]:
    output = RankOutput(plan, None, console)
    results: Results = {rank.rank: [] for rank in plan.ranks}

    def on_output(message: Message) -> None:
        if message.get("stream") != 1:
            output(message)
            return
        for line in message["blob"].splitlines():
            if line.startswith(b'{"'):
                results[message["rank"]].append(json.loads(line))

    cluster.on_output = on_output
    events = Attempt(cluster, plan, console or Console(), output, lambda event: None).run()
    return diagnose(plan, events, output.last_words), results
