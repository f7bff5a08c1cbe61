"""Blobs, tree nodes and packs, in the store's formats."""

import os
import stat
import struct
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import IntEnum

from blake3 import blake3

from ..errors import SourceError

CHUNK_BYTES = 256 << 10
NODE_VERSION = b"\x01"
PACK_START = b"hcpack1\n"
END_TAG, BLOB_TAG, NODE_TAG = range(3)


class Kind(IntEnum):
    FILE = 1
    EXECUTABLE = 2
    SYMLINK = 3
    DIRECTORY = 4


@dataclass(frozen=True, slots=True)
class Item:
    kind: Kind
    size: int
    digest: str


@dataclass(frozen=True, slots=True)
class _File:
    path: bytes
    size: int


@dataclass(frozen=True, slots=True)
class _Node:
    encoded: bytes
    children: list[str]


class Objects:
    """Objects by digest, each tree after what it names. The content of files stays on disk."""

    def __init__(self) -> None:
        self._objects: dict[str, _File | _Node | bytes] = {}

    def __contains__(self, digest: str) -> bool:
        return digest in self._objects

    def add_content(self, content: bytes, kind: Kind = Kind.FILE) -> Item:
        return Item(kind, len(content), self._add(blake3(content), content))

    def add_file(self, path: bytes, kind: Kind = Kind.FILE) -> Item:
        hasher, size = blake3(), 0
        for chunk in _chunks(path):
            hasher.update(chunk)
            size += len(chunk)
        return Item(kind, size, self._add(hasher, _File(path, size)))

    def add_tree(self, entries: Mapping[bytes, Item]) -> Item:
        encoded = NODE_VERSION + b"".join(
            struct.pack("<BQ32sB", item.kind, item.size, _raw(item.digest), len(name)) + name
            for name, item in sorted(entries.items())
        )
        hasher = blake3(encoded, derive_key_context="hotcell tree node")
        node = _Node(encoded, [item.digest for item in entries.values()])
        return Item(Kind.DIRECTORY, 0, self._add(hasher, node))

    def children(self, digests: Iterable[str]) -> set[str]:
        nodes = (self._objects[digest] for digest in digests)
        return {child for node in nodes if isinstance(node, _Node) for child in node.children}

    def pack(self, wanted: Collection[str]) -> Iterator[bytes]:
        """Yields a pack in large pieces. If a file has changed, it stops short of its end mark."""
        buffer = bytearray(PACK_START)
        for digest in self._objects:
            for piece in self._record(digest) if digest in wanted else ():
                buffer += piece
                if len(buffer) >= CHUNK_BYTES:
                    yield bytes(buffer)
                    buffer.clear()
        yield bytes(buffer) + _header(END_TAG, 0)

    def _add(self, hasher: blake3, content: _File | _Node | bytes) -> str:
        digest = f"blake3:{hasher.hexdigest()}"
        self._objects.setdefault(digest, content)
        return digest

    def _record(self, digest: str) -> Iterator[bytes]:
        match self._objects[digest]:
            case bytes(content):
                yield _header(BLOB_TAG, len(content)) + content
            case _Node(encoded):
                yield _header(NODE_TAG, len(encoded)) + encoded
            case _File(path, size):
                yield _header(BLOB_TAG, size)
                hasher = blake3()
                for chunk in _chunks(path):
                    hasher.update(chunk)
                    if (size := size - len(chunk)) < 0:
                        break
                    yield chunk
                if hasher.digest() != _raw(digest):
                    raise _changed(path)


def _chunks(path: bytes) -> Iterator[bytes]:
    try:
        # The path may have become a symlink or a FIFO since it was listed.
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", 0) as file:
            before = os.fstat(file.fileno())
            if not stat.S_ISREG(before.st_mode):
                raise _changed(path)
            while chunk := file.read(CHUNK_BYTES):
                yield chunk
            if os.fstat(file.fileno()).st_mtime_ns != before.st_mtime_ns:
                raise _changed(path)
    except OSError as error:
        raise SourceError(f"cannot read {os.fsdecode(path)!r}: {error.strerror}") from error


def _changed(path: bytes) -> SourceError:
    return SourceError(f"{os.fsdecode(path)!r} changed while it was read; try again")


def _header(tag: int, size: int) -> bytes:
    return struct.pack("<BQ", tag, size)


def _raw(digest: str) -> bytes:
    return bytes.fromhex(digest.removeprefix("blake3:"))
