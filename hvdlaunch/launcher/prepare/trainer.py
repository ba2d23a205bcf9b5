"""Learn what a preset needs to know from the hosts, and hand its settings to them."""

from __future__ import annotations

from collections.abc import Callable

from hvdlaunch.launcher.cluster import transfer
from hvdlaunch.launcher.cluster.cluster import Cluster
from hvdlaunch.launcher.plan.model import LaunchPlan
from hvdlaunch.launcher.plan.settings import Settings
from hvdlaunch.launcher.runs.paths import RunPaths
from hvdlaunch.launcher.spec.model import JobSpec
from hvdlaunch.shared import trainerfiles
from hvdlaunch.shared.protocol.facts import TrainerFacts
from hvdlaunch.shared.protocol.questions import InspectTrainer

Ask = Callable[[InspectTrainer], dict[str, TrainerFacts]]


def inspect_trainer(spec: JobSpec, ask: Ask | None = None) -> dict[str, TrainerFacts]:
    """Read the trainer's files.

    `ask` puts a question to every host. Without it, this machine's files stand for theirs.
    """
    if not spec.trainer:
        return {}

    def here(question: InspectTrainer) -> dict[str, TrainerFacts]:
        return dict.fromkeys((host.name for host in spec.hosts), trainerfiles.inspect(question))

    ask = ask or here
    settings = Settings(spec, spec.trainer, {})
    if settings.config_files:  # They say where the other files are.
        answers = ask(InspectTrainer(settings.config_files))
        settings = Settings(spec, spec.trainer, next(iter(answers.values())).texts)
    texts = [*settings.config_files, *(path for path, _ in settings.required_files)]
    texts += [settings.marker] if settings.marker else []
    return ask(InspectTrainer(texts, settings.row_files))


def stage_config(cluster: Cluster, plan: LaunchPlan) -> None:
    if plan.trainer and plan.trainer.config:
        import yaml

        text = yaml.safe_dump(plan.trainer.config).encode()
        folders = {host.name: host.run_dir for host in plan.hosts}
        transfer.upload(
            cluster, folders, [transfer.Upload(RunPaths().preset_config, 0o600, lambda: text)]
        )
