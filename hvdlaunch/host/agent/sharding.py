"""Cut manifests into the shards of this host's ranks. Runs as a child of the agent."""

import contextlib
import os
from typing import Dict, List, Sequence

from hvdlaunch.errors import HostError, UsageError
from hvdlaunch.host.system.children import answer
from hvdlaunch.shared import shards
from hvdlaunch.shared.checksums import checksum
from hvdlaunch.shared.manifests import rewrite
from hvdlaunch.shared.manifests.parallel import align
from hvdlaunch.shared.manifests.rows import Manifest
from hvdlaunch.shared.native import to_native
from hvdlaunch.shared.protocol.questions import ShardSummary, WriteShards

_ROWS_AT_ONCE = 8192


def write_shards(request: WriteShards) -> Dict[str, ShardSummary]:
    reports = {}
    for training in (True, False):
        wanted = {each.name: each for each in request.manifests if each.training == training}
        with contextlib.ExitStack() as stack:
            manifests = {
                name: stack.enter_context(
                    contextlib.closing(Manifest(os.path.expanduser(to_native(each.path))))
                )
                for name, each in wanted.items()
            }
            align(manifests)
            assignments: Dict[int, List[Sequence[int]]] = {}
            # Manifests of equal length may be parallel, so they share one assignment.
            # It is by size if any of them has sizes.
            for name, manifest in sorted(manifests.items(), key=lambda item: not item[1].sizes):
                rows = len(manifest)
                if not rows:
                    raise UsageError(
                        f"{manifest.path} has no rows", "check that it is the right file"
                    )
                if rows not in assignments:
                    assignments[rows] = (
                        shards.deal_equally(rows, request.size, manifest.sizes)
                        if training
                        else shards.deal_once(rows, request.size)
                    )
                for shard in wanted[name].shards:
                    _write(manifest, assignments[rows][shard.rank], to_native(shard.path))
                reports[name] = _report(manifest, assignments[rows], training)
    return reports


def _write(manifest: Manifest, rows: Sequence[int], path: str) -> None:
    """Hosts that share a disk write different ranks' shards, so nobody writes the same file."""
    change = rewrite.rewriter(manifest)
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "wb") as file:
            file.write(rewrite.header(manifest))
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                raw = manifest.raw(rows[start : start + _ROWS_AT_ONCE])
                file.write(b"\n".join(map(change, raw) if change else raw) + b"\n")
    except OSError as error:
        raise HostError(
            f"cannot write the shard {path}: {error.strerror}",
            "give --run-dir a folder with room that you can write to",
        ) from None


def _report(manifest: Manifest, assignment: List[Sequence[int]], training: bool) -> ShardSummary:
    layout = manifest.layout
    notes = list(layout.notes)
    if rewrite.shard_delimiter(manifest) != layout.delimiter:
        notes.append(f"it is separated by {layout.delimiter!r}; its shards have commas")
    elif layout.delimiter == ";":
        notes.append("it is separated by semicolons, and so are its shards")
    size = layout.size if training and len(assignment) > 1 else None
    return ShardSummary(
        sha256=checksum(manifest.path),
        rows=len(manifest),
        most=max(map(len, assignment)),
        repeated=sum(map(len, assignment)) - len(manifest),
        balanced_by=layout.header[size] if isinstance(size, int) else size,
        notes=notes,
    )


def main() -> None:
    answer(write_shards)
