"""Keep parallel text files, such as a source and its translation, line for line."""

import itertools
import os
from array import array
from typing import Dict, List

from hvdlaunch.errors import UsageError
from hvdlaunch.shared.manifests.rows import Manifest

_PAIRED_NAMES = ({"src", "tgt"}, {"src", "trg"}, {"source", "target"})


def align(manifests: Dict[str, Manifest]) -> None:
    """Keep a blank line wherever a parallel file has text on that line."""
    manifests = {name: each for name, each in manifests.items() if each.layout.kind == "lines"}

    def last(manifest: Manifest) -> int:
        return manifest.end_lines[-1] if len(manifest) else 0

    groups: List[List[Manifest]] = []
    for manifest in manifests.values():
        for group in groups:
            if group[0].line_count == manifest.line_count or last(group[0]) == last(manifest):
                group.append(manifest)
                break
        else:
            groups.append([manifest])
    for (name, one), (other_name, other) in itertools.combinations(manifests.items(), 2):
        together = any(one in group and other in group for group in groups)
        same_stem = os.path.splitext(one.path)[0] == os.path.splitext(other.path)[0]
        if not together and (same_stem or {name, other_name} in _PAIRED_NAMES):
            raise UsageError(
                f"{one.path} has {last(one):,} lines and {other.path} has {last(other):,}, "
                "so they cannot be parallel",
                "make their lines match; if they are unrelated, give them unrelated names",
            )
    for group in groups:
        if any(manifest.first_lines != group[0].first_lines for manifest in group):
            filled = bytearray(max(map(last, group)))
            for line in itertools.chain.from_iterable(manifest.first_lines for manifest in group):
                filled[line] = 1
            lines = array("I", itertools.compress(itertools.count(), filled))
            for manifest in group:
                manifest.keep_lines(lines)
