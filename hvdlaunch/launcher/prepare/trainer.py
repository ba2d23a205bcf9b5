"""Learn what a preset needs to know from the hosts, and hand its settings to them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from hvdlaunch.launcher.cluster import transfer
from hvdlaunch.launcher.cluster.cluster import Cluster
from hvdlaunch.launcher.plan.commands import PRESET_CONFIG
from hvdlaunch.launcher.plan.model import LaunchPlan
from hvdlaunch.launcher.plan.settings import Settings
from hvdlaunch.launcher.spec.model import JobSpec
from hvdlaunch.shared import trainerfiles
from hvdlaunch.shared.protocol.facts import TrainerFacts
from hvdlaunch.shared.protocol.wire import Message

Ask = Callable[[Message], Mapping[str, dict[str, Any]]]


def inspect_trainer(spec: JobSpec, ask: Ask | None = None) -> dict[str, TrainerFacts]:
    """`ask` puts a question to every host. Without it, this machine's files stand for theirs."""
    if not spec.trainer:
        return {}

    def here(question: Message) -> dict[str, dict[str, Any]]:
        return dict.fromkeys((host.name for host in spec.hosts), trainerfiles.inspect(question))

    ask = ask or here
    settings = Settings(spec, spec.trainer, {})
    if settings.config_files:  # They say where the other files are.
        answers = ask({"type": "trainer", "texts": settings.config_files, "rows": []})
        settings = Settings(spec, spec.trainer, next(iter(answers.values()))["texts"])
    texts = [*settings.config_files, *(path for path, _ in settings.required_files)]
    texts += [settings.marker] if settings.marker else []
    answers = ask({"type": "trainer", "texts": texts, "rows": settings.row_files})
    return {name: TrainerFacts(**fields) for name, fields in answers.items()}


def stage_config(cluster: Cluster, plan: LaunchPlan) -> None:
    if plan.trainer and plan.trainer.config:
        import yaml

        text = yaml.safe_dump(plan.trainer.config).encode()
        folders = {host.name: host.run_dir for host in plan.hosts}
        transfer.upload(cluster, folders, [transfer.Upload(PRESET_CONFIG, 0o600, lambda: text)])
