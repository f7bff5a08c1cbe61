"""Repositories that a guest unpacks or fetches, so that this machine need not have them."""

from collections.abc import Iterator

from .. import models
from .._endpoint import StrPath
from .._requests import placement, present
from .._source.objects import CHUNK_BYTES
from .._values import Depth, Source, check_depth
from ..errors import SourceError
from .transport import AsyncTransport, Request

FULL_DEPTH = 2**31 - 1


class AsyncImports:
    def __init__(self, transport: AsyncTransport, defaults: models.SandboxSpec) -> None:
        self._transport = transport
        self._defaults = defaults

    async def archive(self, archive: bytes | StrPath) -> Source:
        """Stores the files of a tar, plain or compressed, or of a zip."""
        content = archive if isinstance(archive, bytes) else lambda: _chunks(archive)
        request = Request("POST", "/imports/archive", content=content, idempotent=True)
        return _source(await self._transport.call(request))

    async def git(
        self,
        url: str,
        revision: str | None = None,
        *,
        token: str | None = None,
        username: str | None = None,
        with_git: bool = False,
        depth: Depth = None,
    ) -> Source:
        """Stores a revision of a remote repository, by default its `HEAD`."""
        check_depth(depth, with_git)
        body = placement(self._defaults) | present(
            url=url,
            revision=revision,
            token=None if token is None else {"value": token},
            username=username,
            with_git=with_git,
            depth=FULL_DEPTH if depth == "full" else depth,
        )
        request = Request("POST", "/imports/git", json=body, idempotent=True)
        return _source(await self._transport.call(request))


def _chunks(path: StrPath) -> Iterator[bytes]:
    try:
        with open(path, "rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                yield chunk
    except OSError as error:
        raise SourceError(f"cannot read {path}: {error.strerror}") from error


def _source(imported: models.Imported) -> Source:
    return Source(
        imported["base"],
        git_dir=imported.get("git_dir"),
        commit=imported.get("commit"),
        origin=imported["origin"],
        notices=imported["notices"],
    )
