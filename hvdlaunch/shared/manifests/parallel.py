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

    parallel_sets: List[List[Manifest]] = []
    for manifest in manifests.values():
        for parallel in parallel_sets:
            if parallel[0].line_count == manifest.line_count or last(parallel[0]) == last(manifest):
                parallel.append(manifest)
                break
        else:
            parallel_sets.append([manifest])
    for (name, one), (other_name, other) in itertools.combinations(manifests.items(), 2):
        together = any(one in parallel and other in parallel for parallel in parallel_sets)
        same_stem = os.path.splitext(one.path)[0] == os.path.splitext(other.path)[0]
        if not together and (same_stem or {name, other_name} in _PAIRED_NAMES):
            raise UsageError(
                f"{one.path} has {last(one):,} lines and {other.path} has {last(other):,}, "
                "so they cannot be parallel",
                "make their lines match; if they are unrelated, give them unrelated names",
            )
    for parallel in parallel_sets:
        if any(manifest.first_lines != parallel[0].first_lines for manifest in parallel):
            filled = bytearray(max(map(last, parallel)))
            for line in itertools.chain.from_iterable(
                manifest.first_lines for manifest in parallel
            ):
                filled[line] = 1
            lines = array("I", itertools.compress(itertools.count(), filled))
            for manifest in parallel:
                manifest.keep_lines(lines)
