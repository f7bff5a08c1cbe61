"""What a task and a sandbox's diff share: their changes as a patch, a bundle or a branch."""

from abc import ABC, abstractmethod
from typing import Unpack

from .. import models
from .._bundles import make_branch
from .._endpoint import StrPath
from .._requests import BundleOptions, route
from .._values import Source
from .runtime import call_blocking
from .transport import AsyncTransport, Request


class AsyncChanges(ABC):
    _transport: AsyncTransport
    _path: str

    @abstractmethod
    def _trees(self) -> tuple[str, str, models.Origin]:
        """Returns the base, the result and the repository that the base came from."""

    @property
    def result(self) -> Source:
        """The changed tree, from which other work can start. It has no `.git`."""
        _, result, origin = self._trees()
        return Source(result, origin=origin)

    async def patch(self) -> bytes:
        """Returns a patch that `git apply` takes in the repository that the work started from."""
        base, result, origin = self._trees()
        query = {"base": base, "object_format": origin.get("object_format")}
        if directory := origin.get("directory"):
            exact = directory.get("path_base64")
            query["directory_base64" if exact else "directory"] = exact or directory["path"]
        return await self._transport.download(route("trees", result, "patch"), query)

    async def stat(self) -> list[models.StatLine]:
        """Returns the lines added and removed in each file."""
        base, result, _ = self._trees()
        path = route("trees", result, "stat")
        stat: models.DiffStat = await self._transport.get(path, {"base": base})
        return stat["files"]

    async def bundle(self, branch: str = "hotcell", **options: Unpack[BundleOptions]) -> bytes:
        """Returns a git bundle of the guest's commits, and one more for what was uncommitted."""
        body = {"branch": branch, **options}
        request = Request("POST", f"{self._path}/bundle", json=body, idempotent=True)
        return (await self._transport.send(request)).content

    async def branch(self, repository: StrPath, name: str, **options: Unpack[BundleOptions]) -> str:
        """Makes the bundle a new branch of a local repository, and returns its commit."""
        bundle = await self.bundle(name, **options)
        return await call_blocking(lambda: make_branch(repository, name, bundle))
