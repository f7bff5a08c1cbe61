"""Reads a local directory into the store's objects. Nothing here talks to the daemon."""

import os
from pathlib import Path

from .. import models
from .._endpoint import StrPath
from .._git import Repository
from .._requests import json_path
from .._values import Source
from ..errors import SourceError
from .git_dir import GitOptions, add_git_dir
from .objects import Objects
from .scan import scan
from .view import GitView, outer_ignore_rules


def read_source(
    directory: StrPath, git: GitOptions | None, scratch: Path
) -> tuple[Source, Objects]:
    """`scratch` is an empty directory, which must last until the objects are sent."""
    try:
        return _read(Path(directory).resolve(strict=True), git, scratch.resolve())
    except OSError as error:
        raise SourceError(f"cannot read {directory}: {error}") from error


def _read(path: Path, git: GitOptions | None, scratch: Path) -> tuple[Source, Objects]:
    objects = Objects()
    notices: list[str] = []
    repository = Repository.around(path)
    if git and (repository is None or repository.top != path):
        raise SourceError(f"with_git needs the top of a git working tree, and {path} is none")
    if repository is None:
        return Source(scan(path, None, objects, notices), notices=notices), objects

    subdirectory = Path(*path.relative_to(repository.top).parts)
    view = GitView.of(repository, subdirectory)
    base = scan(path, view, objects, notices)
    origin: models.Origin = {"object_format": repository.object_format()}
    if subdirectory.parts:
        origin["directory"] = json_path(os.fsencode(subdirectory))
    rules = outer_ignore_rules(repository, subdirectory, notices) if view else None
    commit = repository.ask("rev-parse", "--verify", "--quiet", "HEAD^{commit}")
    git_dir = None
    if git:
        if commit is None:
            raise SourceError("with_git needs a commit, and this branch has none yet")
        git_dir = add_git_dir(repository, commit, git, scratch, objects, notices)
    return Source(base, git_dir, commit, origin, rules, notices), objects
