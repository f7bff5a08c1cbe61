"""Makes a clean `.git` from one commit and its history. No file is copied from the user's."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from .._git import Repository, as_lines
from .._values import Depth
from ..errors import GitError
from .history import History, pack_history
from .objects import Objects
from .packs import KnownPacks, Packer

CARRIED_SETTINGS = {
    "autocrlf": ("bool-or-str", ("true", "input")),
    "eol": ("bool-or-str", ("crlf",)),
    "fileMode": ("bool", ("false",)),
    "symlinks": ("bool", ("false",)),
}
"""The settings that decide whether a file counts as modified: their types and unusual values."""


@dataclass(frozen=True)
class Author:
    name: str
    email: str

    @classmethod
    def parse(cls, text: str) -> "Author":
        found = re.fullmatch(r"([^<>]+)<([^<>]+)>", text.strip())
        parts = [part.strip() for part in found.groups()] if found else [""]
        if not all(part and not re.search(r"[\x00-\x1f\x7f]", part) for part in parts):
            raise ValueError("give the author as 'NAME <EMAIL>'")
        return cls(*parts)

    def config(self) -> str:
        name, email = (re.sub(r'["\\]', r"\\\g<0>", it) for it in (self.name, self.email))
        return f'[user]\n\tname = "{name}"\n\temail = "{email}"\n'


@dataclass(frozen=True)
class GitOptions:
    depth: Depth
    author: Author | None
    known_packs: KnownPacks
    reuses_packs: bool = True


def add_git_dir(
    source: Repository,
    commit: str,
    options: GitOptions,
    scratch: Path,
    objects: Objects,
    notices: list[str],
) -> str:
    """Returns the digest of the new tree, whose larger files lie in `scratch`."""
    shallow_file = source.path("shallow")
    already_shallow = set(shallow_file.read_text().split()) if shallow_file.exists() else set()
    git = _borrow_objects(source, already_shallow, scratch)
    packer = Packer(git, objects, source.top, options.known_packs, options.reuses_packs)
    try:
        history = pack_history(packer, commit, options.depth, notices)
    except GitError:
        if options.depth is not None or not any(source.path("objects/pack").glob("*.promisor")):
            raise
        history = pack_history(packer, commit, 1, notices)
        notices.append(
            "git in the sandbox has only the last commit, because the repository is a partial "
            "clone that lacks files of earlier ones"
        )
    branch = source.ask("symbolic-ref", "--quiet", "HEAD")
    refs = ({branch: commit} if branch else {}) | _pack_tags(source, packer, history)

    files = {
        b"HEAD": as_lines([f"ref: {branch}" if branch else commit]),
        b"config": _config(source, options.author).encode(),
        b"packed-refs": as_lines(f"{id} {name}" for name, id in refs.items()),
        b"shallow": as_lines(history.shallow(already_shallow)),
    }
    entries = {name: objects.add_content(content) for name, content in files.items() if content}
    entries[b"index"] = objects.add_file(os.fsencode(_write_index(source, git, commit, notices)))
    entries[b"objects"] = objects.add_tree({b"pack": objects.add_tree(history.packs)})
    entries[b"refs"] = objects.add_tree({})
    return objects.add_tree(entries).digest


def _borrow_objects(source: Repository, shallow: set[str], scratch: Path) -> Repository:
    """Makes an empty repository in which git has the source's objects, but none of its settings."""
    git = Repository(scratch / "empty", scratch / "borrowed", reads_user_config=False)
    for directory in (git.top, git.git_dir / "refs", git.git_dir / "objects/info"):
        directory.mkdir(parents=True)
    # Through a link, so that the path needs no quoting.
    (git.git_dir / "source").symlink_to(source.path("objects"))
    (git.git_dir / "objects/info/alternates").write_text("../source\n")
    (git.git_dir / "HEAD").write_text("ref: refs/heads/none\n")
    (git.git_dir / "config").write_text(_format(source) + "[core]\n\tcommitGraph = false\n")
    if shallow:
        (git.git_dir / "shallow").write_bytes(as_lines(shallow))
    return git


def _pack_tags(source: Repository, packer: Packer, history: History) -> dict[str, str]:
    """Returns the tags of the history's commits, and adds a pack with the annotated ones."""
    listed = source.ask("show-ref", "--tags", "--dereference") or ""
    ids = {name: id for id, _, name in (it.partition(" ") for it in listed.split("\n") if it)}
    commits = {name: ids.get(name + "^{}", id) for name, id in ids.items() if "^" not in name}
    tags = {name: ids[name] for name in commits if commits[name] in history.parents}
    if annotated := [name for name in tags if tags[name] != commits[name]]:
        wanted = as_lines(tags[name] for name in annotated)
        history.packs |= packer.pack(wanted + as_lines((commits[it] for it in annotated), "^"))
    return tags


def _write_index(source: Repository, git: Repository, commit: str, notices: list[str]) -> Path:
    """Writes the commit's index. Files that would wrongly look changed are marked as skipped."""
    git.run("read-tree", commit)
    paths = git.fields("ls-files", "-z")
    marked = source.fields("ls-files", "-z", "-t")
    skipped = {line[2:] for line in marked if line.startswith(b"S")}.intersection(paths)
    answers = source.fields("check-attr", "-z", "--stdin", "filter", input=_with_nuls(paths))
    filters = zip(answers[::3], answers[2::3], strict=True)
    if filtered := [path for path, it in filters if it not in (b"unspecified", b"unset")]:
        notices.append(
            "git in the sandbox leaves alone the files that are under a filter, such as "
            f"{os.fsdecode(filtered[0])!r}; changes to them still come back in the diff"
        )
    if skipped := skipped.union(filtered):
        marks = _with_nuls(sorted(skipped))
        git.run("update-index", "--skip-worktree", "-z", "--stdin", input=marks)
    return git.git_dir / "index"


def _config(source: Repository, author: Author | None) -> str:
    config = _format(source) + "[core]\n\tbare = false\n"
    for name, (kind, unusual) in CARRIED_SETTINGS.items():
        value = (source.ask("config", f"--type={kind}", f"core.{name}") or "").lower()
        if value in unusual:
            config += f"\t{name} = {value}\n"
    # Otherwise the first commit could make git repack the whole history.
    config += "[gc]\n\tautoPackLimit = 0\n"
    return config + (author.config() if author else "")


def _format(source: Repository) -> str:
    if source.object_format() == "sha256":
        return "[core]\n\trepositoryFormatVersion = 1\n[extensions]\n\tobjectFormat = sha256\n"
    return "[core]\n\trepositoryFormatVersion = 0\n"


def _with_nuls(paths: list[bytes]) -> bytes:
    return b"".join(path + b"\0" for path in paths)
