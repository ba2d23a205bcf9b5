"""The block of figures that stays under the job's output on a terminal."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from hvdlaunch.shared.text import clock, printable

_MOST_HOSTS = 8
_WIDEST = 100
_COLOURS = {"lost": "red", "failed": "red", "slow": "yellow", "starting": "dim", "joining": "dim"}


def render(
    phase: str, progress: Mapping[str, Any], size: tuple[int, int], colour: bool
) -> list[str]:
    """Return the lines, none of them wider than the window."""
    width, height = size
    file = io.StringIO()
    console = Console(
        file=file,
        width=max(1, min(_WIDEST, width - 1)),
        height=height,
        force_terminal=True,
        color_system="standard" if colour else None,
    )
    console.print(Group(_headline(phase, progress), *_figures(progress), *_hosts(progress)))
    return file.getvalue().splitlines()[: max(0, height - 3)]


def _line(*parts: str | tuple[str, str]) -> Text:
    return Text.assemble(*parts, no_wrap=True, overflow="ellipsis")


def _headline(phase: str, progress: Mapping[str, Any]) -> RenderableType:
    words = [_line((f" {phase} ", "reverse"))]
    if "epoch" in progress:
        words.append(_line(f"epoch {progress['epoch']}/{progress['epochs']}"))
    grid = Table.grid(padding=(0, 2), expand="done" in progress)
    for _ in words:
        grid.add_column(no_wrap=True)
    if "done" not in progress:
        grid.add_row(*words)
        return grid
    grid.add_column(ratio=1)
    grid.add_column(no_wrap=True)
    left = f"{clock(progress['seconds_left'])} left" if "seconds_left" in progress else ""
    grid.add_row(*words, ProgressBar(1, progress["done"], complete_style="green"), _line(left))
    return grid


def _figures(progress: Mapping[str, Any]) -> list[Text]:
    forms = {
        "step": ("step ", "{:,}", ""),
        "loss": ("loss ", "{:.4g}", ""),
        "examples_per_second": ("", "{:,.0f}", " examples/s"),
        "gpu_percent": ("GPUs ", "{:.0f}%", ""),
    }
    shown = [
        _line(before, (form.format(progress[name]), "bold"), after)
        for name, (before, form, after) in forms.items()
        if name in progress
    ]
    return [_line("   ").join(shown)] if shown else []


def _hosts(progress: Mapping[str, Any]) -> list[Text]:
    hosts = list(progress.get("hosts", {}).items())
    width = max((len(names) for names, _ in hosts), default=0)
    lines = []
    for names, state in hosts[:_MOST_HOSTS]:
        style = next((colour for word, colour in _COLOURS.items() if word in state), "green")
        lines.append(_line(f"{printable(names):{width}}  ", (state, style)))
    return lines + [_line("and more; see `hvdlaunch status`")] * (len(hosts) > _MOST_HOSTS)
