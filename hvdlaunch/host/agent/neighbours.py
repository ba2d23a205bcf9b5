"""Give a shard the surroundings of its manifest, as links.

A trainer may join a row's path to the manifest's folder, to a folder beside it or to a root line,
and may add an ending. None of that needs to be known if the same names are beside the shard.

Files are linked only if the rows name them. Any other file may be parallel to the whole manifest,
or a cache of it, and must not be read beside a shard.
"""

import contextlib
import os
import re
from typing import Dict, Iterable, List, Mapping, Sequence, Set

from hvdlaunch.shared import owned
from hvdlaunch.shared.manifests.header import is_file_name
from hvdlaunch.shared.manifests.rows import Manifest

_WORD = re.compile(rb"[^\s,;|\"'/.:=\\]+")
_PATH = re.compile(rb"[^\s,;|\"'\0]+")
_MANY_FOLDERS = 5000  # More are linked only if the rows name them, as files are.


def link(target: str, place: str) -> None:
    """Only a link is replaced. Another host may be making the same one."""
    try:
        os.symlink(target, place)
    except FileExistsError:
        if os.path.islink(place) and os.readlink(place) != target:
            partial = owned.partial_name(place)
            os.symlink(target, partial)
            owned.put_in_place(partial, place)


def _words(rows: Iterable[bytes]) -> Set[bytes]:
    return {word for row in rows for word in _WORD.findall(row)}


class _Folder:
    def __init__(self, path: str, sample: Sequence[bytes]) -> None:
        self.path = path
        is_folder: Dict[str, bool] = {}
        with contextlib.suppress(OSError):
            for entry in os.scandir(path):
                with contextlib.suppress(OSError):
                    is_folder[entry.name] = entry.is_dir()
        self.folders = {name for name, yes in is_folder.items() if yes and name[0] != "."}
        if len(self.folders) > _MANY_FOLDERS:
            self.folders = set()
        self.by_word: Dict[bytes, List[str]] = {}
        for name in is_folder.keys() - self.folders:
            first = _WORD.match(os.fsencode(name))
            if first:
                self.by_word.setdefault(first.group(), []).append(name)
        if 2 * sum(bool(_words([row]) & self.by_word.keys()) for row in sample) <= len(sample):
            self.by_word = {}

    def mirror(self, place: str, words: Set[bytes], left_out: Iterable[str] = ()) -> None:
        named = {name for word in words & self.by_word.keys() for name in self.by_word[word]}
        inside = os.path.realpath(place) + "/"
        for name in (self.folders | named).difference(left_out):
            target = os.path.join(self.path, name)
            if name in named or not inside.startswith(os.path.realpath(target) + "/"):
                link(target, os.path.join(place, name))


class Neighbours:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._home = os.path.dirname(os.path.abspath(manifest.path))
        sample = [] if manifest.layout.paths else manifest.sample()
        self._beside = _Folder(self._home, sample)
        text = b"\n".join([manifest.top_line, *sample])
        self._above = _Folder(os.path.realpath(self._home + "/.."), sample * (b"../" in text))
        # One level up may be everybody's homes, so only folders that the rows lead into count.
        paths = [each for each in map(os.fsdecode, _PATH.findall(text)) if is_file_name(each)][:3]
        self._above.folders = {
            name
            for name in self._above.folders
            if b"../" + os.fsencode(name) in text
            or any(os.path.exists(f"{self._above.path}/{name}/{path}") for path in paths)
        }

    def link_from(self, shard: str, rows: Sequence[int], others: Mapping[str, str]) -> None:
        """`others` has the same rank's shard of each of the job's manifests."""
        place, own = os.path.split(shard)
        names_files = self._beside.by_word or self._above.by_word
        words = _words(self._manifest.raw(rows)) if names_files else set()
        parallel = self._beside.by_word.get(os.fsencode(own.partition(".")[0]), [])
        os.makedirs(place, exist_ok=True)
        self._beside.mirror(place, words, [own, *parallel])
        self._above.mirror(os.path.dirname(place), words, [os.path.basename(place)])
        for path, other in others.items():
            if os.path.dirname(path) == self._home and other != shard:
                link(other, os.path.join(place, os.path.basename(path)))
        top = self._home.split("/")[1]
        if self._manifest.layout.paths and top and not os.path.lexists(f"{place}/{top}"):
            link("/" + top, f"{place}/{top}")  # for a trainer that puts the folder before any path
