"""The SDK's own values. The API's are in `models`."""

from dataclasses import dataclass, field
from typing import Literal

from . import models

Stream = Literal["stdout", "stderr"]
Depth = int | Literal["full"] | None


def check_depth(depth: Depth, with_git: bool) -> None:
    if depth is not None and not with_git:
        raise ValueError("`depth` needs `with_git`")
    if depth not in (None, "full") and not (isinstance(depth, int) and depth >= 1):
        raise ValueError('`depth` must be a number from 1, or "full"')


@dataclass(frozen=True)
class Source:
    """A stored tree that work can start from, with what is known of its repository."""

    base: str
    """The tree's digest."""
    git_dir: str | None = None
    """The digest of the tree that the guest sees as `.git`."""
    commit: str | None = None
    origin: models.Origin | None = None
    ignore_rules: dict[str, object] | None = None
    notices: list[str] = field(default_factory=list)
    """What was left out, and why."""

    @property
    def spec(self) -> models.SandboxSpec:
        """The fields of a request that start work from this tree."""
        spec: models.SandboxSpec = {"base": self.base}
        if self.git_dir:
            spec["git_dir"] = self.git_dir
        if self.origin:
            spec["origin"] = self.origin
        if self.ignore_rules:
            spec["ignore_rules"] = self.ignore_rules
        return spec


@dataclass(frozen=True)
class Output:
    """A piece of a command's output."""

    stream: Stream
    data: bytes
    offset: int
    skipped: int = 0
    """How many bytes before this piece the daemon did not keep."""
    attempt: int = 1
    """A task that lost its host starts again, and so does its output."""
