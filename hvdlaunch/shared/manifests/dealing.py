"""Decide which rows or files of a job's data go to which rank, and say what was decided."""

import contextlib
import hashlib
import os
from typing import Dict, Iterator, List, NamedTuple, Optional, Sequence, Union

from hvdlaunch.errors import UsageError
from hvdlaunch.shared import shards
from hvdlaunch.shared.checksums import checksum
from hvdlaunch.shared.manifests import records, rewrite
from hvdlaunch.shared.manifests.parallel import align
from hvdlaunch.shared.manifests.rows import Manifest
from hvdlaunch.shared.native import from_native, to_native
from hvdlaunch.shared.protocol.questions import ManifestToShard, ShardSummary, WriteShards
from hvdlaunch.shared.text import count, some


class Deal(NamedTuple):
    request: ManifestToShard
    source: Union[Manifest, records.RecordSet]
    lanes: Sequence[Sequence[int]]
    """For each rank, the numbers of its rows or files."""
    summary: ShardSummary


@contextlib.contextmanager
def dealt(request: WriteShards) -> Iterator[List[Deal]]:
    deals = []
    with contextlib.ExitStack() as stack:
        for training in (True, False):
            wanted = {each.name: each for each in request.manifests if each.training == training}
            manifests = {}
            for name, each in wanted.items():
                path = os.path.expanduser(to_native(each.path))
                found = records.find(path)
                if found:
                    deals.append(_deal_files(each, found, request.size))
                    continue
                manifest = Manifest(path, each.header, each.rewrite_paths)
                manifests[name] = stack.enter_context(contextlib.closing(manifest))
                if request.size > 1:  # One rank gets every line, whatever the first is.
                    manifest.refuse_doubt(f"write {name}={each.path},header=yes or ,header=no")
            deals += _deal_rows(wanted, manifests, request.size)
        yield deals


def _deal_rows(
    wanted: Dict[str, ManifestToShard], manifests: Dict[str, Manifest], ranks: int
) -> Iterator[Deal]:
    for manifest in manifests.values():
        if not len(manifest):
            raise UsageError(f"{manifest.path} has no rows", "check that it is the right file")
    warnings = align(manifests)
    lanes: Dict[int, List[Sequence[int]]] = {}
    # Manifests of equal length may be parallel, so they share one assignment.
    # It is by size if any of them has sizes.
    for name, manifest in sorted(manifests.items(), key=lambda item: not item[1].sizes):
        rows, request = len(manifest), wanted[name]
        if rows not in lanes and request.training:
            lanes[rows] = shards.deal_equally(rows, ranks, manifest.sizes)
        elif rows not in lanes:
            lanes[rows] = shards.deal_once(rows, ranks)
        summary = _summary(manifest, lanes[rows], request.training, warnings.get(name))
        yield Deal(request, manifest, lanes[rows], summary)


def _summary(
    manifest: Manifest, lanes: List[Sequence[int]], training: bool, warning: Optional[str]
) -> ShardSummary:
    layout = manifest.layout
    notes = list(layout.notes)
    if manifest.blank_rows:
        notes.append(f"{count(manifest.blank_rows, 'blank line')} left out")
    if rewrite.shard_delimiter(manifest) != layout.delimiter:
        notes.append(f"it is separated by {layout.delimiter!r}; its shards have commas")
    elif layout.delimiter == ";":
        notes.append("it is separated by semicolons, and so are its shards")
    if not layout.paths and any(b"../../" in row for row in manifest.sample()):
        warning = warning or (
            f"{manifest.path} has paths that climb two folders, which lead nowhere from a shard's "
            "folder\n  fix: if the script starts them from the manifest, make them absolute"
        )
    size = layout.size if training and len(lanes) > 1 else None
    return ShardSummary(
        sha256=checksum(manifest.path),
        kind=layout.kind,
        rows=len(manifest),
        least=min(map(len, lanes)),
        most=max(map(len, lanes)),
        repeated=sum(map(len, lanes)) - len(manifest),
        header=layout.header,
        root=layout.root,
        balanced_by=None if size is None else layout.name_of(size),
        paths=[layout.name_of(column) for column in layout.paths],
        notes=notes,
        warning=warning,
    )


def _deal_files(request: ManifestToShard, found: records.RecordSet, ranks: int) -> Deal:
    counts = [file.records for file in found.files]
    lanes = shards.deal_whole(counts, ranks)
    totals = [sum(counts[index] for index in lane) for lane in lanes]
    if not (min(totals) if request.training else max(totals)):
        raise UsageError(
            f"{request.path} has {count(sum(map(bool, counts)), 'TFRecord file')} with records, "
            f"which is too few for {count(ranks, 'rank')}",
            "write the records into more files, or leave out --data and shard them in the script",
        )
    listing = [(from_native(os.path.basename(file.path)), *file[1:]) for file in found.files]
    notes = [f"leaving out {some(found.left_out)}, which hold no records"] * bool(found.left_out)
    summary = ShardSummary(
        sha256=hashlib.sha256(ascii(listing).encode()).hexdigest(),
        kind="tfrecord",
        rows=sum(counts),
        least=min(totals),
        most=max(totals),
        notes=[f"in {count(len(counts), 'file')}", *notes],
    )
    return Deal(request, found, lanes, summary)
