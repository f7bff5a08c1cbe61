"""Cuts a commit's history into packs that stay the same as the history grows.

The cuts lie on the line of first parents, and the commits' ids choose them, as in a skip list. The
newest few commits have a pack each, those before them one for about 16 commits, and the rest one for
about 256. A last pack has the oldest commit with all its files. So a later upload finds most of its
packs already stored.
"""

from dataclasses import dataclass, field
from itertools import pairwise

from .._git import Repository, as_lines
from .._values import Depth
from .packs import Pack, Packer

USUAL_COMMITS = 500
MAX_USUAL_COMMITS = 5000
USUAL_MIB = 256
TOP_LEVEL = 2


@dataclass
class History:
    parents: dict[str, list[str]] = field(default_factory=dict)
    """Every commit that the packs have, with its parents."""
    packs: Pack = field(default_factory=dict)

    def shallow(self, already_shallow: set[str]) -> list[str]:
        return sorted(
            commit
            for commit, parents in self.parents.items()
            if commit in already_shallow or any(it not in self.parents for it in parents)
        )


def pack_history(packer: Packer, head: str, depth: Depth, notices: list[str]) -> History:
    git = packer.git
    history, line = History(), _first_parents(git, head, depth)
    oldest, size = 0, 0
    for tip, base in pairwise(_cuts(line)):
        commits = _with_parents(git, line[tip], f"^{line[base]}")
        pack = _pack_commits(packer, list(commits), without=f"{line[base]}^{{tree}}")
        size += sum(item.size for item in pack.values())
        if depth is None and size > USUAL_MIB << 20:
            notices.append(
                f"git in the sandbox has only the last {tip + 1} commits, because more would "
                f"take over {USUAL_MIB} MiB; `depth` brings more"
            )
            break
        history.parents |= commits
        history.packs |= pack
        oldest = base
    history.parents |= _with_parents(git, "--max-count=1", line[oldest])
    history.packs |= _pack_commits(packer, [line[oldest]], without=None)
    return history


def _first_parents(git: Repository, head: str, depth: Depth) -> list[str]:
    most = -1 if depth == "full" else depth or MAX_USUAL_COMMITS
    line = git.lines("rev-list", "--first-parent", f"--max-count={most}", head)
    if depth is None:
        # Ending at a cut keeps the oldest commit, whose pack is the largest, the same for long.
        for length in range(USUAL_COMMITS, len(line)):
            if _level(line[length - 1]) == TOP_LEVEL:
                return line[:length]
    return line


def _cuts(line: list[str]) -> list[int]:
    cuts, level = [], 0
    for index, commit in enumerate(line):
        if _level(commit) >= level or index == len(line) - 1:
            cuts.append(index)
            level = _level(commit)
    return cuts


def _level(commit: str) -> int:
    """One commit in 16 has at least level 1, and one in 256 the top level."""
    return TOP_LEVEL - len(commit[:TOP_LEVEL].lstrip("0"))


def _with_parents(git: Repository, *revisions: str) -> dict[str, list[str]]:
    rows = (line.split() for line in git.lines("rev-list", "--parents", *revisions))
    return {commit: parents for commit, *parents in rows}


def _pack_commits(packer: Packer, commits: list[str], without: str | None) -> Pack:
    # Marked as shallow, a commit does not bring its parents along.
    revisions = as_lines(commits, "--shallow ") + as_lines(commits)
    return packer.pack(revisions + as_lines([without] if without else [], "^"))
