"""Write the shards of this host's ranks. Runs as a child of the agent."""

import contextlib
import gzip
import os
import re
from typing import Dict, Iterator, Sequence

from hvdlaunch.errors import HostError
from hvdlaunch.host.agent.neighbours import Neighbours, link
from hvdlaunch.host.system.children import answer
from hvdlaunch.shared import owned
from hvdlaunch.shared.manifests import records, rewrite
from hvdlaunch.shared.manifests.dealing import Deal, dealt
from hvdlaunch.shared.manifests.encoding import is_gzipped
from hvdlaunch.shared.manifests.rows import Manifest, shard_note
from hvdlaunch.shared.native import to_native
from hvdlaunch.shared.protocol.questions import ShardSummary, WriteShards

_ROWS_AT_ONCE = 8192


def write_shards(request: WriteShards) -> Dict[str, ShardSummary]:
    """Hosts that share a disk write different ranks' shards, so nobody writes the same file."""
    with dealt(request) as deals:
        for deal in deals:
            if deal.request.shards:
                with _as_host_error():
                    _write_deal(deal, deals, request.is_resumed)
        return {deal.request.name: deal.summary for deal in deals}


@contextlib.contextmanager
def _as_host_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise HostError(
            f"cannot write the shards{f' in {error.filename}' * bool(error.filename)}: "
            + str(error.strerror),
            "give --run-dir a new folder with room, which you can write to",
        ) from None


def _write_deal(deal: Deal, deals: Sequence[Deal], is_resumed: bool) -> None:
    source = deal.source
    neighbours = Neighbours(source) if isinstance(source, Manifest) else None
    for shard in deal.request.shards:
        path, folder, lane = to_native(shard.path), to_native(shard.folder), deal.lanes[shard.rank]
        if is_resumed and not owned.is_marked(folder):  # Version 1 marked no folders.
            owned.remove_file(path, re.escape(path))
        owned.make_folder(folder, shard_note(source) if isinstance(source, Manifest) else "")
        owned.remove_links(folder)
        if isinstance(source, records.RecordSet):
            given = os.path.expanduser(to_native(deal.request.path))
            _link_files(given, [source.files[index].path for index in lane], folder, path)
        elif neighbours:
            others = {
                os.path.abspath(other.source.path): to_native(each.path)
                for other in deals
                for each in other.request.shards
                if each.rank == shard.rank and isinstance(other.source, Manifest)
            }
            neighbours.link_from(path, lane, others)
            _write_rows(source, lane, path)


def _write_rows(manifest: Manifest, rows: Sequence[int], path: str) -> None:
    with owned.replacing(path) as file, contextlib.ExitStack() as stack:
        write = file.write
        if is_gzipped(manifest.path):
            write = stack.enter_context(gzip.GzipFile("", "wb", 1, file, mtime=0)).write
        write(rewrite.header(manifest))
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            write(rewrite.lines(manifest, rows[start : start + _ROWS_AT_ONCE]))


def _link_files(given: str, files: Sequence[str], folder: str, path: str) -> None:
    """The shard is what the data was: a folder, a pattern or one file."""
    if os.path.isdir(given):
        os.makedirs(path, exist_ok=True)
        base, folder = given, path
    else:
        base = given
        for _ in os.path.relpath(path, folder).split("/"):
            base = os.path.dirname(base)
    for file in files:
        place = os.path.join(folder, os.path.relpath(file, base or "."))
        os.makedirs(os.path.dirname(place), exist_ok=True)
        link(os.path.abspath(file), place)


def main() -> None:
    answer(write_shards)
