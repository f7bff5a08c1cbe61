"""Makes a local branch from a bundle."""

from pathlib import Path
from tempfile import TemporaryDirectory

from ._endpoint import StrPath
from ._git import Repository
from .errors import BranchExists, GitError


def make_branch(repository: StrPath, name: str, bundle: bytes) -> str:
    """Makes the new branch `name` from a bundle with one ref, and returns its commit.

    The objects are checked as `git fsck --strict` would. No hook runs, and the working tree and the
    index stay as they are. The repository may be bare.
    """
    path = Path(repository).resolve()
    if not path.is_dir():
        raise GitError(f"{path} is no directory")
    is_bare = (path / "HEAD").is_file() and (path / "objects").is_dir()
    git = Repository(path, path) if is_bare else Repository.around(path)
    if git is None:
        raise GitError(f"{path} is no git repository")
    ref = f"refs/heads/{name}"
    if name == "HEAD" or name.startswith("-") or git.ask("check-ref-format", ref) is None:
        raise GitError(f"{name!r} is no valid name for a branch")
    if git.ask("show-ref", "--verify", ref):
        raise BranchExists(f"{path} already has the branch {name}; choose another name")

    prerequisites, tip, pack = _parse(bundle)
    for commit in prerequisites:
        if git.ask("cat-file", "-e", f"{commit}^{{commit}}") is None:
            raise GitError(f"{path} lacks the commit {commit} that the work started from")
    _add_pack(git, pack)
    # The empty old value makes this fail if the branch has appeared meanwhile.
    git.run("update-ref", "-m", "hotcell: made from a bundle", ref, tip, "")
    return tip


def _add_pack(git: Repository, pack: bytes) -> None:
    packs = git.path("objects/pack")
    try:
        # Git looks for no pack in a directory below, so a refused one leaves nothing behind.
        with TemporaryDirectory(prefix="tmp_", dir=packs) as quarantine:
            new = Path(quarantine, "new.pack")
            # `git fetch` would check a bundle's objects only since git 2.46.
            said = git.run("index-pack", "--stdin", "--strict", "--fix-thin", new, input=pack)
            checksum = said.split()[-1].decode()
            for suffix in (".pack", ".idx"):
                new.with_suffix(suffix).rename(packs / f"pack-{checksum}{suffix}")
    except OSError as error:
        raise GitError(f"cannot add a pack to {packs}: {error.strerror}") from error


def _parse(bundle: bytes) -> tuple[list[str], str, bytes]:
    header, _, pack = bundle.partition(b"\n\n")
    signature, *lines = header.decode(errors="replace").split("\n")
    ids = [line.partition(" ")[0] for line in lines if not line.startswith("@")]
    prerequisites = [id[1:] for id in ids if id.startswith("-")]
    tips = [id for id in ids if not id.startswith("-")]
    is_bundle = signature in ("# v2 git bundle", "# v3 git bundle") and len(tips) == 1
    if not is_bundle or not all(_is_object_id(id) for id in prerequisites + tips):
        raise GitError("this is no git bundle with one ref")
    return prerequisites, tips[0], pack


def _is_object_id(text: str) -> bool:
    return len(text) in (40, 64) and set(text) <= set("0123456789abcdef")
