"""Tell whether a resumed loop has the data on which its checkpoint was trained."""

import json
import operator
from typing import Any, Callable, Dict, Optional

from hvdlaunch.rank.hook.printing import say, warn_once
from hvdlaunch.rank.hook.settings import setting
from hvdlaunch.rank.training.checkpoint_files import Snapshot


def describe(length: Optional[int], unit: str, sample: Any, parts: int) -> Dict[str, Any]:
    """`parts` is the number of ranks if each holds its own part, and else 1."""
    manifests = json.loads(setting("checksums", "{}"))
    return {
        "manifests": manifests,
        "length": length,
        "unit": unit,
        "sample": sample,
        "parts": parts,
    }


def has_changed(
    snapshot: Snapshot, now: Dict[str, Any], alike: Callable[[Any, Any], bool] = operator.eq
) -> bool:
    """Say what has changed, if anything has."""
    old, change = snapshot.state.get("data", now), None
    if old["parts"] == now["parts"] and old["unit"] == now["unit"]:
        if old["length"] != now["length"] and old["length"] and now["length"]:
            change = f"it had {old['length']:,} {old['unit']}, and has {now['length']:,}"
        elif old["sample"] and now["sample"] and not alike(old["sample"], now["sample"]):
            change = "it has other values, or another order"
    for name, checksum in now["manifests"].items():
        if old["manifests"].get(name, checksum) != checksum:
            change = f"--data {name} has other content"
    if change:
        warn_once(f"the training data has changed since the checkpoint: {change}")
    return bool(change)


def start_epoch_again(snapshot: Snapshot, epoch: int) -> None:
    snapshot.state["trained"] = False
    say(f"epoch {epoch + 1} starts again from its first batch, so that it misses no row")
