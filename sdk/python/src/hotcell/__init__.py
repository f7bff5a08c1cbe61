"""A client of Hotcell, which runs untrusted commands on a repository and returns a diff."""

from . import models
from ._async.client import AsyncClient
from ._async.files import AsyncFiles
from ._async.sandboxes import AsyncCommand, AsyncDiff, AsyncSandbox
from ._async.tasks import AsyncTask
from ._bundles import make_branch
from ._signatures import verify_webhook
from ._sync.client import Client
from ._sync.files import Files
from ._sync.sandboxes import Command, Diff, Sandbox
from ._sync.tasks import Task
from ._values import Output, Source
from .errors import (
    ApiError,
    BranchExists,
    BuildFailed,
    Busy,
    CommandFailed,
    ConfigurationError,
    Conflict,
    Forbidden,
    GitError,
    GuestFailed,
    HotcellError,
    InvalidRequest,
    InvalidSignature,
    LimitExceeded,
    NoResponse,
    NotFound,
    SourceError,
    Unauthenticated,
    Unavailable,
)

__all__ = [
    "ApiError",
    "AsyncClient",
    "AsyncCommand",
    "AsyncDiff",
    "AsyncFiles",
    "AsyncSandbox",
    "AsyncTask",
    "BranchExists",
    "BuildFailed",
    "Busy",
    "Client",
    "Command",
    "CommandFailed",
    "ConfigurationError",
    "Conflict",
    "Diff",
    "Files",
    "Forbidden",
    "GitError",
    "GuestFailed",
    "HotcellError",
    "InvalidRequest",
    "InvalidSignature",
    "LimitExceeded",
    "NoResponse",
    "NotFound",
    "Output",
    "Sandbox",
    "Source",
    "SourceError",
    "Task",
    "Unauthenticated",
    "Unavailable",
    "make_branch",
    "models",
    "verify_webhook",
]
