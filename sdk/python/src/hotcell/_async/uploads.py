"""Sends the daemon those objects of a local directory that it lacks."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from .._endpoint import StrPath
from .._source import read_source
from .._source.git_dir import GitOptions
from .._source.objects import Objects
from .._values import Source
from ..errors import NotFound
from .runtime import call_blocking
from .transport import AsyncTransport, Request

MAX_DIGESTS_PER_QUESTION = 10_000


async def upload(transport: AsyncTransport, directory: StrPath, git: GitOptions | None) -> Source:
    try:
        return await _upload_once(transport, directory, git)
    except NotFound as error:
        if error.code != "objects_missing":
            raise
    # `gc` has removed a pack of an earlier upload, or an object that was there a moment ago.
    return await _upload_once(transport, directory, git and replace(git, reuses_packs=False))


async def _upload_once(
    transport: AsyncTransport, directory: StrPath, git: GitOptions | None
) -> Source:
    with TemporaryDirectory(prefix="hotcell-") as scratch:
        source, objects = await call_blocking(lambda: read_source(directory, git, Path(scratch)))
        await _send_missing(transport, objects, filter(None, (source.base, source.git_dir)))
        return source


async def _send_missing(transport: AsyncTransport, objects: Objects, roots: Iterable[str]) -> None:
    """Asks level by level, since a stored tree has everything below it."""
    wanted: set[str] = set()
    asked: set[str] = set()
    level = sorted(set(roots))
    while level:
        asked.update(level)
        missing: list[str] = []
        for start in range(0, len(level), MAX_DIGESTS_PER_QUESTION):
            body = {"digests": level[start : start + MAX_DIGESTS_PER_QUESTION]}
            question = Request("POST", "/objects/missing", json=body, idempotent=True)
            missing += (await transport.call(question))["digests"]
        if not all(digest in objects for digest in missing):
            raise NotFound("objects_missing", "the daemon lacks a pack of an earlier upload")
        wanted.update(missing)
        level = sorted(objects.children(missing) - asked)
    if wanted:
        pack = partial(objects.pack, wanted)
        await transport.send(Request("POST", "/objects", content=pack, idempotent=True))
