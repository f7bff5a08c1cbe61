"""What the SDK raises."""

from . import models


class HotcellError(Exception):
    """The base of every error below."""


class ConfigurationError(HotcellError):
    """The daemon's URL, the key or the certificates cannot be used."""


class NoResponse(HotcellError):
    """The daemon could not be reached, or did not answer."""

    def __init__(self, message: str, was_sent: bool = False) -> None:
        super().__init__(message)
        self.was_sent = was_sent
        """Whether the request was sent, in which case the daemon may have acted on it."""


class SourceError(HotcellError):
    """A local directory or archive cannot be read, or changed while it was read."""


class GitError(HotcellError):
    """Git failed on this machine."""


class BranchExists(GitError):
    """The repository already has a branch of that name."""


class InvalidSignature(HotcellError):
    """A webhook's delivery is not signed with the secret, or is too old."""


class CommandFailed(HotcellError):
    """A task or a command did not exit with 0. Only `check` raises this."""

    def __init__(self, message: str, record: models.Run) -> None:
        super().__init__(message)
        self.record = record

    def __reduce__(self) -> tuple[object, ...]:
        # A pool of workers pickles what they raise.
        return type(self), (str(self), self.record)


class ApiError(HotcellError):
    """A problem that the daemon reported. A `code` that this SDK does not know has no subclass."""

    def __init__(
        self, code: str, detail: str, status: int | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(code, detail)
        self.code = code
        self.detail = detail
        self.status = status
        """The HTTP status. It is `None` if the error was part of a record or a stream."""
        self.retry_after = retry_after
        """The seconds to wait before trying again, if the daemon said so."""

    def __str__(self) -> str:
        return f"{self.detail} ({self.code})"


class InvalidRequest(ApiError):
    """The request is malformed, or arrived too slowly."""


class Unauthenticated(ApiError):
    """The key is missing, wrong or revoked."""


class Forbidden(ApiError):
    """The key, the tenant's policy or a file's permissions do not allow this."""


class NotFound(ApiError):
    """It does not exist, or it belongs to another tenant."""


class Conflict(ApiError):
    """The current state, or the profile, does not allow this."""


class LimitExceeded(ApiError):
    """Something is larger than the daemon allows."""


class BuildFailed(ApiError):
    """A layer, a step or a command of a template failed."""


class Busy(ApiError):
    """The queue is full, or the tenant is at a quota or a rate limit."""


class GuestFailed(ApiError):
    """The guest, a port in it or its host stopped answering."""


class Unavailable(ApiError):
    """The daemon cannot do this now."""


_CODES: dict[type[ApiError], list[models.Code]] = {
    InvalidRequest: ["invalid_request", "request_timeout"],
    Unauthenticated: ["unauthenticated"],
    Forbidden: ["forbidden", "file_denied", "untrusted"],
    NotFound: ["not_found", "file_not_found", "unknown_template", "objects_missing"],
    Conflict: ["conflict", "profile_unavailable", "sandbox_paused", "snapshot_unfit"],
    LimitExceeded: ["limit_exceeded"],
    BuildFailed: ["build_failed"],
    Busy: ["busy", "rate_limited", "quota_exceeded"],
    GuestFailed: ["guest_failed", "port_closed", "host_lost"],
    Unavailable: ["template_broken", "interrupted", "unavailable", "host_disk_full"],
}


def error_for(
    code: str, detail: str, status: int | None = None, retry_after: float | None = None
) -> ApiError:
    """Returns the exception of the class that `code` belongs to."""
    kind = next((kind for kind, codes in _CODES.items() if code in codes), ApiError)
    return kind(code, detail, status, retry_after)
