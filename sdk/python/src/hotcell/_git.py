"""Runs git so that nothing in a repository, or in its configuration, is executed."""

import os
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from .errors import GitError

SAFE_SETTINGS = ("core.fsmonitor=false", "core.hooksPath=/dev/null", "core.untrackedCache=false")
SAFE_VARIABLES = {
    # A partial clone would otherwise fetch, through programs that its configuration names.
    "GIT_ALLOW_PROTOCOL": "",
    "GIT_NO_LAZY_FETCH": "1",
    "GIT_NO_REPLACE_OBJECTS": "1",
    "GIT_OPTIONAL_LOCKS": "0",
}
USER_CONFIG_VARIABLES = ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM")


@dataclass(frozen=True)
class Repository:
    """Only commands that apply no filter may be run here: none that compares or writes files."""

    top: Path
    git_dir: Path
    reads_user_config: bool = True

    @classmethod
    def at(cls, top: Path) -> "Repository | None":
        """Returns the repository whose working tree starts at `top`, if there is one."""
        dot_git = top / ".git"
        if not dot_git.exists():
            return None
        found = _run(["rev-parse", "--resolve-git-dir", dot_git], Path("/"), _environment())
        return cls(top, dot_git) if found.returncode == 0 else None

    @classmethod
    def around(cls, path: Path) -> "Repository | None":
        """Looks upwards from the resolved `path`. As git does, it stays on one file system."""
        device = path.stat().st_dev
        for directory in (path, *path.parents):
            if directory.stat().st_dev != device or directory.name.lower() == ".git":
                break
            if repository := cls.at(directory):
                return repository
            dot_git = directory / ".git"
            # Reading such a directory whole would send what its repository ignores.
            if dot_git.is_file() and dot_git.read_bytes().startswith(b"gitdir:"):
                raise GitError(f"{dot_git} names a git repository that is not there")
            if dot_git.is_dir() and not os.access(dot_git, os.R_OK | os.X_OK):
                raise GitError(f"you may not read {dot_git}")
        return None

    def run(self, *arguments: str | Path, input: bytes = b"") -> bytes:
        done = self._run(arguments, input)
        if done.returncode != 0:
            cause = done.stderr.decode(errors="replace").strip()[:500]
            raise GitError(f"git {arguments[0]} failed in {self.top}: {cause!r}")
        return done.stdout

    def ask(self, *arguments: str, input: bytes = b"") -> str | None:
        """Returns a command's one line of output, or `None` if it fails."""
        done = self._run(arguments, input)
        return os.fsdecode(done.stdout).removesuffix("\n") if done.returncode == 0 else None

    def lines(self, *arguments: str, input: bytes = b"") -> list[str]:
        return [os.fsdecode(line) for line in self.run(*arguments, input=input).splitlines()]

    def fields(self, *arguments: str, input: bytes = b"") -> list[bytes]:
        """Returns the output of a command that was given `-z`."""
        return self.run(*arguments, input=input).split(b"\0")[:-1]

    def path(self, name: str) -> Path:
        """Returns where the repository keeps `name`, which a linked worktree may share."""
        return self.top / os.fsdecode(self.run("rev-parse", "--git-path", name)[:-1])

    def object_format(self) -> str:
        return self.lines("rev-parse", "--show-object-format")[0]

    def _run(
        self, arguments: Iterable[str | Path], input: bytes
    ) -> subprocess.CompletedProcess[bytes]:
        # Naming both places overrides a `core.worktree` that points elsewhere.
        places = [f"--git-dir={self.git_dir}", f"--work-tree={self.top}"]
        environment = _environment()
        if not self.reads_user_config:
            environment |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
        return _run([*places, *arguments], self.top, environment, input)


def as_lines(items: Iterable[str], prefix: str = "") -> bytes:
    return os.fsencode("".join(f"{prefix}{item}\n" for item in items))


def _environment() -> dict[str, str]:
    kept = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("GIT_") or name in USER_CONFIG_VARIABLES
    }
    return kept | SAFE_VARIABLES


def _run(
    arguments: Iterable[str | Path], cwd: Path, environment: Mapping[str, str], input: bytes = b""
) -> subprocess.CompletedProcess[bytes]:
    settings = [word for setting in SAFE_SETTINGS for word in ("-c", setting)]
    command = ["git", "--no-pager", *settings, *arguments]
    try:
        return subprocess.run(command, cwd=cwd, env=environment, input=input, capture_output=True)
    except OSError as error:
        raise GitError(f"cannot run git: {error}") from error
