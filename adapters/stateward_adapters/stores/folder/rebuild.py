"""Making a folder hold what a listing says."""

import contextlib
import os
import shutil
import stat
from pathlib import Path

from stateward_adapters.disk import sync
from stateward_adapters.stores.folder.listing import Entry, Listing
from stateward_adapters.stores.folder.shelf import Shelf

OUTSIDE = ".outside-the-store"


def rebuild(root: Path, wanted: Listing, shelf: Shelf, present: Listing, *, durably: bool) -> None:
    """`present` is what the folder holds now. Whatever is already right is not touched."""
    for name, entry in present.items():
        if entry.kind == "folder" and not os.access(root / name, os.W_OK):
            (root / name).chmod(entry.mode | stat.S_IRWXU)
    kept = {name: entry for name, entry in present.items() if _can_stay(root / name, entry, wanted.get(name))}
    removed = [name for name in reversed(list(present)) if name not in kept]
    for name in removed:
        if present[name].kind == "folder":
            (root / name).rmdir()
        else:
            (root / name).unlink()
    # A pipe, socket or device belongs to whoever made it, and cannot be made again.
    made = [
        name for name, entry in wanted.items() if entry.kind != "special" and not entry.holds_the_same(kept.get(name))
    ]
    for name in made:
        _make(root / name, wanted[name], shelf, durably=durably)
    if durably:
        for name in {str(Path(each).parent) for each in (*removed, *made)} & wanted.keys():
            if wanted[name].kind == "folder":
                sync(root / name)
    for name, entry in reversed(list(wanted.items())):
        if entry.kind in ("file", "folder") and stat.S_IMODE((root / name).lstat().st_mode) != entry.mode:
            (root / name).chmod(entry.mode)


def for_a_copy(source: Path, listing: Listing) -> Listing:
    """The listing with no way out: a link into the source leads into the copy, and any other leads nowhere.

    The copy is ours to write to, also where the source is read-only.
    """
    copied = {}
    for name, entry in listing.items():
        if entry.kind == "link":
            target = Path(os.path.realpath(source / name))
            inside = target if target.is_relative_to(source) else source / OUTSIDE / target.relative_to(target.anchor)
            copied[name] = entry._replace(content=os.path.relpath(inside, (source / name).parent))
        elif entry.kind != "special":
            needed = stat.S_IRWXU if entry.kind == "folder" else stat.S_IRUSR | stat.S_IWUSR
            copied[name] = entry._replace(mode=entry.mode & 0o777 | needed)
    return copied


def _can_stay(path: Path, entry: Entry, wanted: Entry | None) -> bool:
    if wanted is None or entry.kind != "file":
        return entry.holds_the_same(wanted)
    # The same file is written in place, since a server may hold it open. Another might be a hard link to anything.
    same_file = wanted.kind == "file" and entry.stamp.inode == wanted.stamp.inode and os.access(path, os.W_OK)
    return same_file or entry.holds_the_same(wanted)


def _make(path: Path, entry: Entry, shelf: Shelf, *, durably: bool) -> None:
    if entry.kind == "folder":
        path.mkdir()
    elif entry.kind == "link":
        path.symlink_to(entry.content)
    else:
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
        with shelf.path(entry.content).open("rb") as content, os.fdopen(os.open(path, flags, 0o600), "wb") as file:
            shutil.copyfileobj(content, file)
            file.flush()
            with contextlib.suppress(PermissionError):
                os.utime(file.fileno(), ns=(entry.stamp.modified, entry.stamp.modified))
            if durably:
                os.fsync(file.fileno())
    if durably:
        with contextlib.suppress(PermissionError):
            os.chown(path, *entry.owner, follow_symlinks=False)
