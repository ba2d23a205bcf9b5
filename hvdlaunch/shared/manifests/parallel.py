"""Keep parallel files, such as a source and its translation, row for row, in any mix of formats.

A blank line is either padding or an empty row. The other files' numbers of rows tell which.
"""

import itertools
import os
import re
from array import array
from typing import Dict, Optional, Sequence, Tuple

from hvdlaunch.errors import UsageError
from hvdlaunch.shared.manifests.rows import Manifest

_PAIRED_NAMES = (
    *({"src", "tgt"}, {"src", "trg"}, {"source", "target"}, {"x", "y"}),
    *({"inputs", "targets"}, {"input", "output"}),
)
_LABELS = {"label", "labels", "targets", "transcripts"}


def align(manifests: Dict[str, Manifest]) -> Dict[str, str]:
    """Keep a blank line wherever a parallel file has a row. Return warnings, by name."""
    left = list(manifests.values())
    while len(left) > 1:
        counts = {count for each in left for count in (len(each), *each.places_with_blanks)}
        count = max(counts, key=lambda count: _merit(left, count))
        parallel = [each for each in left if _keeps_blanks(each, count) is not None]
        left = [each for each in left if each not in parallel]
        _keep_in_step(parallel, count)
    warnings = {}
    for (name, one), (other_name, other) in itertools.combinations(manifests.items(), 2):
        if len(one) != len(other):
            warnings.update(_compare({name: one, other_name: other}))
    return warnings


def _keeps_blanks(manifest: Manifest, count: int) -> Optional[bool]:
    """Tell whether it needs its blank lines to have this many rows. None if it cannot have them."""
    least, most = manifest.places_with_blanks
    return False if count == len(manifest) else True if least <= count <= most else None


def _merit(manifests: Sequence[Manifest], count: int) -> Tuple[int, int, int]:
    """Most files should agree. Plain text often has empty rows, and other formats seldom."""
    found = [(each.layout.kind, _keeps_blanks(each, count)) for each in manifests]
    agreeing = sum(keeps is not None for _, keeps in found)
    odd = sum(bool(keeps) and kind != "lines" for kind, keeps in found)
    return agreeing, -odd, count if agreeing > 1 else -count


def _keep_in_step(parallel: Sequence[Manifest], count: int) -> None:
    if all(len(each) == count for each in parallel):
        return
    places = [each.places() if len(each) < count else range(count) for each in parallel]
    filled = bytearray(count)
    for place in itertools.chain.from_iterable(places):
        filled[place] = 1
    kept = array("I", itertools.compress(itertools.count(), filled))
    for manifest in parallel:
        if len(manifest) < count:
            manifest.keep_places(kept)


def _compare(pair: Dict[str, Manifest]) -> Dict[str, str]:
    """Files of different lengths look parallel by their names, or if the lengths are near."""
    one, other = pair.values()
    names, stems = {name.lower() for name in pair}, [_stem(each.path) for each in (one, other)]
    are_named_so = stems[0] == stems[1] or names in _PAIRED_NAMES or len(names & _LABELS) == 1
    are_near = abs(len(one) - len(other)) <= max(2, len(one) // 100)
    are_plain = one.layout.kind == other.layout.kind == "lines" and not names & _LABELS
    counts = f"{one.path} has {len(one):,} rows and {other.path} has {len(other):,}"
    if are_named_so and (are_near or are_plain):
        raise UsageError(
            f"{counts}, so they cannot be parallel",
            "make their rows match; if they are unrelated, give them unrelated names",
        )
    if are_named_so or are_near:
        fix = "if they belong together, make their rows match"
        return {list(pair)[-1]: f"{counts}, so their shards are not parallel\n  fix: {fix}"}
    return {}


def _stem(path: str) -> str:
    return os.path.splitext(re.sub(r"\.gz$", "", path))[0]
