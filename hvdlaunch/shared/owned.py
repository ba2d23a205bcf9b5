"""Delete, empty and replace files. No other module does, and each function here wants a proof.

The proof that hvdlaunch made a file is a name that nobody else gives, or a mark in its folder.
What lacks a proof can only be moved aside. A file that is gone already is no error.
"""

import contextlib
import errno
import os
import re
from typing import IO, Iterator, Optional

MARK = ".made-by-hvdlaunch"
_PARTIAL = r"\.hvdlaunch-[0-9a-f]{8}"


class NotOurs(OSError):
    def __init__(self, path: str) -> None:
        super().__init__(None, "hvdlaunch did not make it", path)


def is_marked(folder: str) -> bool:
    return not os.path.islink(folder) and os.path.isfile(os.path.join(folder, MARK))


def make_folder(folder: str, note: str = "") -> None:
    """Create the folder, or take over an empty one, and mark it. The mark can hold a note."""
    os.makedirs(folder, 0o700, exist_ok=True)
    if not is_marked(folder) and os.listdir(folder):
        raise NotOurs(folder)
    with open(os.path.join(folder, MARK), "w", encoding="utf-8") as file:
        file.write(note)


def note_in(folder: str) -> Optional[str]:
    with contextlib.suppress(OSError), open(os.path.join(folder, MARK), encoding="utf-8") as file:
        return file.read()
    return None


def remove_folder(folder: str, named: Optional[str] = None) -> None:
    """Remove a marked folder, or one whose name matches, with all in it. No link is followed."""
    if not os.path.lexists(folder):
        return
    if os.path.islink(folder) or not (is_marked(folder) or _is_named(folder, named)):
        raise NotOurs(folder)
    for parent, folders, files in os.walk(folder, topdown=False):
        # The mark goes last, so that a removal which was cut short can be repeated.
        for name in sorted(folders + files, key=MARK.__eq__):
            _remove(os.path.join(parent, name))
    _remove(folder)


def remove_file(path: str, named: str) -> None:
    """Remove a file whose path ends in a match of the pattern."""
    if not _is_named(path, named):
        raise NotOurs(path)
    _remove(path)


def empty_file(path: str, named: str) -> None:
    if not _is_named(path, named):
        raise NotOurs(path)
    with contextlib.suppress(FileNotFoundError):
        os.truncate(path, 0)


def move_aside(path: str, place: str) -> None:
    """Move anything to a place where nothing is yet."""
    if os.path.lexists(path):
        os.makedirs(os.path.dirname(place), exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # A host on the same disk was quicker.
            if os.path.lexists(place) and os.path.lexists(path):
                raise NotOurs(place)
            try:
                os.rename(path, place)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                import shutil

                shutil.move(path, place)


def remove_links(folder: str) -> None:
    """Remove the links under a marked folder, and leave its files."""
    if not is_marked(folder):
        raise NotOurs(folder)
    for parent, folders, files in os.walk(folder):
        for path in filter(os.path.islink, (os.path.join(parent, n) for n in folders + files)):
            _remove(path)


def remove_if_empty(folder: str) -> bool:
    try:
        os.rmdir(folder)
    except OSError:
        return False
    return True


def partial_name(path: str) -> str:
    """Return a name beside the path, under which its new content can be written."""
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name[:50]}.hvdlaunch-{os.urandom(4).hex()}")


def is_partial(path: str) -> bool:
    return bool(re.search(_PARTIAL + "$", path))


def put_in_place(partial: str, path: str, named: Optional[str] = None) -> None:
    """The caller has made sure that what is at the path, if anything, may go."""
    if not (is_partial(partial) or _is_named(partial, named)):
        raise NotOurs(partial)
    os.replace(partial, path)


def discard(partial: str) -> None:
    with contextlib.suppress(OSError):
        remove_file(partial, r"[^/]*" + _PARTIAL)


@contextlib.contextmanager
def replacing(path: str, mode: int = 0o666) -> Iterator[IO[bytes]]:
    """Write one of our files whole or not at all. A link at the path is not followed."""
    partial = partial_name(path)
    try:
        with open(os.open(partial, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode), "w+b") as file:
            yield file
        put_in_place(partial, path)
    finally:
        discard(partial)


def overwrite(path: str, data: bytes) -> None:
    """Write one of our files in place, which a full disk allows. Spaces fill the rest of it."""
    with open(os.open(path, os.O_WRONLY | os.O_NOFOLLOW), "wb") as file:
        size = os.fstat(file.fileno()).st_size
        if len(data) > size:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)
        file.write(data.ljust(size))


def _is_named(path: str, pattern: Optional[str]) -> bool:
    return bool(pattern and re.search(f"(^|/)({pattern})$", os.path.normpath(path)))


def _remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if os.path.isdir(path) and not os.path.islink(path):
            os.rmdir(path)
        else:
            os.remove(path)
