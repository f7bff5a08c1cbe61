"""Finds the daemon as the CLI does: by its URL, or through its home."""

import fcntl
import json
import os
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from .errors import ConfigurationError, NoResponse

UNIX_SCHEME = "unix://"
SYSTEM_HOME = Path("/var/lib/hotcell")
MAX_SOCKET_PATH_BYTES = 107

StrPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Endpoint:
    url: str
    key: str | None = field(repr=False)

    @property
    def socket(self) -> str | None:
        return self.url.removeprefix(UNIX_SCHEME) if self.url.startswith(UNIX_SCHEME) else None

    @property
    def origin(self) -> str:
        return "http://localhost" if self.socket else self.url.rstrip("/")


class Locator:
    """Says where the daemon is now. An emulated daemon gets a new port at each start."""

    def __init__(
        self, url: str | None, key: str | None, ca: StrPath | None, home: StrPath | None
    ) -> None:
        self._url = url or (None if home else os.environ.get("HOTCELL_URL"))
        self._key = (key or os.environ.get("HOTCELL_KEY", "")).strip() or None
        self._ca = ca or os.environ.get("HOTCELL_CA") or None
        self._home = Path(home).absolute() if home else _serving_home()
        self._directories: list[int] = []
        if self._url and not _is_usable(self._url):
            raise ConfigurationError(
                "HOTCELL_URL must be like https://HOST:PORT, http://HOST:PORT or unix:///PATH"
            )
        if self._key and not (self._key.isascii() and self._key.isprintable()):
            raise ConfigurationError("HOTCELL_KEY holds characters that no key has")

    def locate(self) -> Endpoint:
        if self._url:
            return Endpoint(self._url, self._key)
        url = _published_url(self._home)
        if url and url.startswith(UNIX_SCHEME):
            return Endpoint(url, self._key)
        # Once the home's daemon is dead, anybody could listen on its port and collect the key.
        if not url or not _is_locked(self._home):
            raise NoResponse(f"no daemon runs in {self._home}; start one with `hotcell up`")
        try:
            return Endpoint(url, self._key or (self._home / "run/key").read_text().strip())
        except OSError as error:
            raise ConfigurationError(f"cannot read the home's key: {error}") from error

    def certificates(self, endpoint: Endpoint) -> ssl.SSLContext:
        if not endpoint.origin.startswith("https"):
            # This trusts nobody, and saves the time of loading the system's certificates.
            return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            return ssl.create_default_context(cafile=self._ca)
        except OSError as error:
            raise ConfigurationError(
                f"HOTCELL_CA must name a file of PEM certificates, and {self._ca} is none"
            ) from error

    def socket_path(self, endpoint: Endpoint) -> str | None:
        """Returns a path to the socket that is short enough for `connect`, until `close`."""
        socket = endpoint.socket
        if socket is None or len(os.fsencode(socket)) <= MAX_SOCKET_PATH_BYTES:
            return socket
        directory, name = os.path.split(socket)
        try:
            self._directories.append(os.open(directory, os.O_RDONLY))
        except OSError as error:
            raise NoResponse(f"no daemon answers at {endpoint.url}: {error}") from error
        return f"/proc/self/fd/{self._directories[-1]}/{name}"

    def close(self) -> None:
        while self._directories:
            os.close(self._directories.pop())


def _is_usable(url: str) -> bool:
    try:
        parts = urlsplit(url)
        is_http = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return is_http or (url.startswith(UNIX_SCHEME) and url != UNIX_SCHEME)


def _serving_home() -> Path:
    """Returns the user's own home or, if no daemon runs there, the system's."""
    if chosen := os.environ.get("HOTCELL_HOME"):
        return Path(chosen).absolute()
    if os.geteuid() == 0:
        return SYSTEM_HOME
    own = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "hotcell")
    return SYSTEM_HOME if not _is_locked(own) and _published_url(SYSTEM_HOME) else own


def _published_url(home: Path) -> str | None:
    try:
        return str(json.loads((home / "run/endpoint.json").read_bytes())["url"])
    except (OSError, ValueError, KeyError):
        return None


def _is_locked(home: Path) -> bool:
    try:
        with open(home / "run/lock", "rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
