"""Walks a directory and hashes what belongs to its tree. It follows no symlink."""

import os
import stat
from pathlib import Path

from .._git import Repository
from .objects import Item, Kind, Objects
from .view import GitView


def scan(directory: Path, view: GitView | None, objects: Objects, notices: list[str]) -> str:
    """Returns the tree's digest. Without a `view`, everything but `.git` belongs to the tree."""
    entries = _Scanner(objects, notices).entries(os.fsencode(directory), view)
    return objects.add_tree(entries).digest


class _Scanner:
    def __init__(self, objects: Objects, notices: list[str]) -> None:
        self._objects = objects
        self._notices = notices

    def entries(self, directory: bytes, view: GitView | None) -> dict[bytes, Item]:
        with os.scandir(directory) as listing:
            found = [entry for entry in listing if entry.name.lower() != b".git"]
        items = {}
        for entry in found:
            item = None
            if not entry.is_dir(follow_symlinks=False):
                if view is None or view.includes_file(entry.name):
                    item = self._leaf(entry)
            elif view is None:
                item = self._subdirectory(entry.path, None)
            elif inner := view.enter(entry.name):
                item = self._subdirectory(entry.path, inner)
            if item:
                items[entry.name] = item
        return items

    def _subdirectory(self, path: bytes, view: GitView | None) -> Item | None:
        may_be_nested = view is None or not view.holds_tracked_files
        if may_be_nested and (nested := Repository.at(Path(os.fsdecode(path)))):
            return self._objects.add_tree(self.entries(path, GitView.of(nested)))
        if view and view.is_submodule:
            self._notices.append(
                f"the submodule {os.fsdecode(path)!r} is not checked out, so it is an empty "
                "directory; run `git submodule update --init` to include it"
            )
            return self._objects.add_tree({})
        entries = self.entries(path, view)
        # Git does not see empty directories.
        return self._objects.add_tree(entries) if entries or view is None else None

    def _leaf(self, entry: os.DirEntry[bytes]) -> Item | None:
        mode = entry.stat(follow_symlinks=False).st_mode
        if stat.S_ISREG(mode):
            kind = Kind.EXECUTABLE if mode & stat.S_IXUSR else Kind.FILE
            return self._objects.add_file(entry.path, kind)
        if stat.S_ISLNK(mode):
            return self._objects.add_content(os.readlink(entry.path), Kind.SYMLINK)
        self._notices.append(f"the special file {os.fsdecode(entry.path)!r} is left out")
        return None
