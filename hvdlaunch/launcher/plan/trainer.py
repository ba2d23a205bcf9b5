"""Plan for a trainer that has a preset: its batch, its rate, and how its command must change."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping
from typing import Any

from hvdlaunch.errors import UsageError
from hvdlaunch.launcher.plan.model import Problem, RunIdentity, TrainerPlan
from hvdlaunch.launcher.plan.placeholders import placeholders_in
from hvdlaunch.launcher.plan.settings import Settings
from hvdlaunch.launcher.spec import values
from hvdlaunch.launcher.spec.model import JobSpec
from hvdlaunch.launcher.spec.presets import Changes, Preset
from hvdlaunch.shared.protocol.facts import TrainerFacts
from hvdlaunch.shared.rates import Batch, Scaling, resolve_batch
from hvdlaunch.shared.text import count


def check_settings(preset: Preset, settings: Settings) -> None:
    for rule in preset.refuse:
        for name in rule["settings"]:
            if settings.is_on(name):
                raise UsageError(f"{name} cannot be used: {rule['message']}", rule["fix"])


def plan_trainer(
    spec: JobSpec, preset: Preset, run: RunIdentity, size: int, facts: Mapping[str, TrainerFacts]
) -> TrainerPlan:
    """Plan the trainer's settings. `facts` has each host that runs ranks, rank 0's first."""
    return _Planner(spec, preset, run, size, facts).plan()


class _Planner:
    def __init__(
        self,
        spec: JobSpec,
        preset: Preset,
        run: RunIdentity,
        size: int,
        facts: Mapping[str, TrainerFacts],
    ) -> None:
        self._spec, self._preset, self._run, self._size = spec, preset, run, size
        self._facts, self._first = facts, next(iter(facts.values()))
        self._settings = Settings(spec, preset, self._first.texts)
        self._changes: Changes = dict(preset.arguments)
        self._config: dict[str, Any] = {}
        self._notes: list[str] = []

    def plan(self) -> TrainerPlan:
        preset, settings = self._preset, self._settings
        check_settings(preset, settings)
        # What is in the folder at first may be a pretrained model. Only a change is this run's.
        marker = self._first.texts.get(settings.marker or "") or ""
        seen = hashlib.sha256(marker.encode()).hexdigest()[:16]
        stored = self._run.trainer or {"marker": seen}
        resumes = bool(marker) and (self._spec.resume or seen != stored["marker"])
        if marker and self._spec.fresh and not self._run.trainer:
            raise UsageError(
                f"--fresh cannot keep {preset.name} from loading what is in {settings.checkpoints}",
                f"give {preset.checkpoints[0]} a new folder",
            )
        if resumes:
            self._notes.append(f"{preset.name} resumes from {settings.checkpoints}")
            self._changes |= self._with_folder(preset.resume_args)

        batch, target = self._batch()
        scaling, base_lr = self._rate(batch, target)
        self._even_out(batch)
        for flag in filter(settings.stated, preset.private):
            # A killed rank leaves a lock beside its cache, so an attempt starts a new one.
            self._changes[flag] = f"{settings.stated(flag)}.{{rank}}-of-{{size}}.{{attempt}}"

        bare = self._changes | self._with_folder(preset.no_checkpoint_args)
        return TrainerPlan(
            scaling,
            base_lr,
            {
                host: bare
                if resumes and not own.texts.get(settings.marker or "")
                else self._changes
                for host, own in self._facts.items()
            },
            self._config,
            stored,
            tuple(self._notes),
            tuple(self._problems()),
        )

    def _with_folder(self, changes: Changes) -> Changes:
        folder = self._settings.checkpoints or ""
        folder = self._first.home + folder[1:] if folder.startswith("~/") else folder
        return {
            flag: each and each.replace("{checkpoints}", folder) for flag, each in changes.items()
        }

    def _set(self, name: str | None, value: float) -> None:
        if name and name.startswith("-"):
            self._changes[name] = str(value)
        elif name:
            *sections, key = name.split(".")
            node = self._config
            for section in sections:
                node = node.setdefault(section, {})
            node[key] = value

    def _batch(self) -> tuple[Batch, int | None]:
        """Return the batch, and the effective batch that the trainer's own settings aim at."""
        spec, preset, settings, size = self._spec, self._preset, self._settings, self._size
        own = settings.number(preset.batch_size, values.integer(0))
        own_target = settings.number(preset.target_batch_size, values.integer(1))
        derived = spec.global_batch_size and not preset.target_batch_size
        if derived and not settings.stated(preset.batch_size or "-"):
            own = None
        if own and own_target is None and settings.has_unknown_defaults(preset.target_batch_size):
            own = own if spec.global_batch_size or spec.accumulate else None
        per_rank = spec.batch_size or own
        if not preset.target_batch_size:
            batch = resolve_batch(size, per_rank, spec.accumulate, spec.global_batch_size)
            if batch.accumulate > 1 and "accumulate" not in placeholders_in(spec):
                raise UsageError(
                    f"{preset.name} cannot accumulate, as in {batch.describe()}",
                    "leave out --accumulate, and give either --batch-size or --global-batch-size",
                )
        elif not per_rank:
            if own == 0 or spec.global_batch_size or spec.accumulate:
                raise UsageError(
                    f"{preset.name} needs a fixed batch size, so that all ranks accumulate alike",
                    f"add --batch-size, or set {preset.batch_size}",
                )
            self._notes.append(f"{preset.name}'s effective batch depends on its model")
            return Batch(size), own_target
        elif spec.accumulate:
            batch = resolve_batch(size, per_rank, spec.accumulate, spec.global_batch_size)
        else:
            target = spec.global_batch_size or own_target
            if not target and not own:
                raise UsageError(
                    f"the effective batch that {preset.name} aims at is not known",
                    "add --global-batch-size or --accumulate",
                )
            batch = Batch(size, per_rank, math.ceil((target or 1) / (per_rank * size)))
            if target and target != batch.effective:
                unit = settings.get(preset.batch_unit) or "examples"
                self._notes.append(
                    f"{preset.name} accumulates whole batches, so the target of {target:,} {unit} "
                    f"per update becomes {batch.effective:,}"
                )
        asked = spec.batch_size or spec.global_batch_size or spec.accumulate
        if asked and batch.per_rank and batch.effective:
            self._set(preset.batch_size, batch.per_rank)
            self._set(preset.target_batch_size, batch.effective)
        return batch, own_target

    def _rate(self, batch: Batch, target: int | None) -> tuple[Scaling, float | None]:
        """Return the scaling, and the base rate."""
        spec, preset, run = self._spec, self._preset, self._run
        scales = preset.multiplies_lr or "lr_scaling" in spec.given
        own = self._settings.number(preset.lr, values.positive) if scales else None
        base = spec.lr or own or run.base_lr
        stored_batch = run.base_batch_size if base == run.base_lr else None
        tuned_for = spec.base_batch_size or stored_batch or target or batch.per_rank
        scaling = Scaling(batch, spec.lr_scaling, tuned_for)
        if not base or not preset.lr:
            return self._left_alone(scaling), base
        for name in filter(self._settings.stated, preset.lr_overridden_by):
            raise UsageError(f"{name} would override the planned rate", "remove it")
        times = self._size if preset.multiplies_lr else 1
        passed = float(f"{base * scaling.factor / times:.12g}")
        self._set(preset.lr, passed)
        self._changes |= preset.lr_args
        if times > 1:
            self._notes.append(
                f"{preset.name} multiplies its rate by {times} ranks, so it is given {passed:g}"
            )
        return scaling, base

    def _left_alone(self, scaling: Scaling) -> Scaling:
        preset, given = self._preset, self._spec.given
        if not preset.lr:
            return scaling
        factor = self._size if preset.multiplies_lr else 1
        if given & {"lr_scaling", "base_batch_size"} and scaling.factor != factor:
            raise UsageError(
                f"{preset.name}'s rate is not known, so it cannot be scaled", "add --lr"
            )
        what = f"multiplies its own rate by {factor}" if factor > 1 else "keeps its own rate"
        self._notes.append(f"{preset.name} {what}; --lr would set it")
        return scaling._replace(rule="linear" if factor > 1 else "none")

    def _even_out(self, batch: Batch) -> None:
        """Limit the rows so that all ranks get the same number of batches.

        The trainer assigns rows in turn and drops a short batch. One extra batch is a deadlock.
        """
        preset, paths = self._preset, self._settings.row_files
        counts = [self._first.rows.get(path) for path in paths]
        if not paths or not batch.per_rank or None in counts or self._size == 1:
            return
        rows = sum(filter(None, counts))
        rows = min(rows, self._settings.number(preset.row_limit, values.integer(0)) or rows)
        unit = batch.per_rank * self._size
        if rows < unit:
            raise UsageError(
                f"{count(rows, 'row')} cannot fill one step: {batch.describe()}",
                "use a smaller batch, or fewer ranks",
            )
        if rows % unit:
            self._set(preset.row_limit, rows - rows % unit)
        self._notes.append(
            f"{preset.name} shards its {count(rows, 'row')} itself, into "
            f"{rows // unit:,} batches for each rank"
            + f"; the last {rows % unit:,} are left out, so that no rank has one more"
            * bool(rows % unit)
        )

    def _problems(self) -> list[Problem]:
        settings, first, found = self._settings, self._first, []
        for host, own in self._facts.items():
            for path, rule in settings.required_files:
                if rule["text"] not in (own.texts.get(path) or rule["text"]):
                    found.append(Problem(host, "preset", rule["message"], rule["fix"]))
            for path in (*settings.config_files, *settings.row_files):
                content = own.rows.get(path, own.texts.get(path))
                if content is None:
                    fix = "check the path; it must be a file on that host"
                    found.append(Problem(host, "preset", f"cannot read {path}", fix))
                elif path in own.rows and first.rows[path] not in (None, content):
                    message = f"{path} has {content:,} rows, but {first.rows[path]:,} for rank 0"
                    found.append(Problem(host, "preset", message, "copy the same file everywhere"))
        return found
