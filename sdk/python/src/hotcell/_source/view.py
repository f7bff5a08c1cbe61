"""What git sees of a working tree, and the ignore rules that come from outside it."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from .._git import Repository

SUBMODULE_MODE = b"160000"
MAX_RULES_BYTES = 16 << 20


@dataclass
class GitView:
    """One directory, with the entries that are tracked or that no rule ignores."""

    ignores_case: bool
    entries: dict[bytes, "GitView | None"] = field(default_factory=dict)
    """A file has no view."""
    holds_tracked_files: bool = False
    is_submodule: bool = False

    @classmethod
    def of(cls, repository: Repository, subdirectory: Path = Path()) -> "GitView | None":
        """Returns `None` for a subdirectory that git does not look into."""
        view = cls(repository.ask("config", "--type=bool", "core.ignoreCase") == "true")
        for line in repository.fields("ls-files", "-z", "--stage"):
            details, _, path = line.partition(b"\t")
            view._insert(path, is_tracked=True, is_submodule=details.startswith(SUBMODULE_MODE))
        only = ["--", f":(literal){subdirectory}"] if subdirectory.parts else []
        for path in repository.fields("ls-files", "-z", "--others", "--exclude-standard", *only):
            view._insert(path, is_tracked=False, is_submodule=False)

        for name in subdirectory.parts:
            view = view.enter(os.fsencode(name)) or cls(view.ignores_case)
            if view.is_submodule:
                return None
        if subdirectory.parts and not view.entries:
            is_ignored = repository.ask("check-ignore", "--no-index", f"./{subdirectory}")
            return None if is_ignored else view
        return view

    def includes_file(self, name: bytes) -> bool:
        return self._key(name) in self.entries

    def enter(self, name: bytes) -> "GitView | None":
        return self.entries.get(self._key(name))

    def _key(self, name: bytes) -> bytes:
        return name.lower() if self.ignores_case else name

    def _insert(self, path: bytes, *, is_tracked: bool, is_submodule: bool) -> None:
        # Git lists a nested repository with a final slash, which leaves `last` empty.
        *directories, last = self._key(path + b"/" if is_submodule else path).split(b"/")
        view = self
        for name in directories:
            view.holds_tracked_files |= is_tracked
            inner = view.entries.get(name) or GitView(self.ignores_case)
            view.entries[name] = inner
            view = inner
        view.is_submodule |= is_submodule
        if last:
            view.holds_tracked_files |= is_tracked
            view.entries.setdefault(last, None)


def outer_ignore_rules(
    repository: Repository, subdirectory: Path, notices: list[str]
) -> dict[str, object]:
    """Returns the rules from outside the tree, which keep new files out of the diff."""
    config = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))
    chosen = repository.ask("config", "--type=path", "core.excludesFile")
    global_file = config / "git/ignore" if chosen is None else repository.top / chosen
    found = [("", global_file), ("", repository.path("info/exclude"))]
    for parent in reversed(subdirectory.parents):
        file = repository.top / parent / ".gitignore"
        # As in git, a `.gitignore` that is a symlink does not count.
        if not file.is_symlink():
            found.append((_text(parent), file))

    files = []
    for directory, file in found:
        patterns = _read_rules(file)
        if not any(line.strip() and line[0] != "#" for line in patterns.split("\n")):
            continue
        # A repository's configuration could name any file as its rules, even a private key.
        if any(word in file.resolve().name.lower() for word in ("ignore", "exclude")):
            files.append({"directory": directory, "patterns": patterns})
        else:
            notices.append(
                f"the ignore rules in {str(file)!r} apply to the input but not to the diff; to "
                'have them sent, put "ignore" or "exclude" in the file\'s name'
            )
    return {"subdirectory": _text(subdirectory), "files": files}


def _read_rules(file: Path) -> str:
    if not file.is_file():
        return ""
    if file.stat().st_size > MAX_RULES_BYTES:
        raise OSError(f"{file} passes the limit of {MAX_RULES_BYTES} bytes of rules")
    return file.read_bytes().decode(errors="replace")


def _text(directory: Path) -> str:
    return os.fsencode("/".join(directory.parts)).decode(errors="replace")
