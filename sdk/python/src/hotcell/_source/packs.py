"""Makes git's packs, and remembers their digests so that a later upload need not make them again."""

import os
from dataclasses import dataclass
from pathlib import Path

from blake3 import blake3

from .._git import Repository
from .objects import Item, Objects

MAX_KNOWN_PACKS = 20_000

Pack = dict[bytes, Item]
"""A pack and its index, by their names."""
KnownPacks = dict[tuple[Path, bytes], Pack]
"""By repository too, since one that only names another's commits must not get their files."""


@dataclass(frozen=True)
class Packer:
    git: Repository
    objects: Objects
    source: Path
    known: KnownPacks
    reuses: bool

    def pack(self, revisions: bytes) -> Pack:
        """Returns a pack of what `git pack-objects --revs` reads from `revisions`."""
        key = self.source, blake3(revisions).digest()
        if self.reuses and (pack := self.known.get(key)):
            return pack
        if len(self.known) >= MAX_KNOWN_PACKS:
            self.known.clear()
        pack = self.known[key] = self._write(revisions)
        return pack

    def _write(self, revisions: bytes) -> Pack:
        # With one thread, the same repository gives the same bytes.
        options = ["-q", "--revs", "--delta-base-offset", "--threads=1"]
        prefix = self.git.git_dir / "pack"
        (checksum,) = self.git.lines("pack-objects", *options, str(prefix), input=revisions)
        files = [os.fsencode(f"{prefix}-{checksum}.{suffix}") for suffix in ("pack", "idx")]
        return {os.path.basename(file): self.objects.add_file(file) for file in files}
