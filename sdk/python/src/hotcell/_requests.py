"""Builds requests and reads errors, without any I/O."""

import os
from base64 import b64encode
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Literal, TypedDict
from urllib.parse import quote

import httpx

from . import models
from ._values import Source
from .errors import HotcellError, error_for

Argv = str | Sequence[str]
"""A program with its arguments, or a script for `sh -c`."""
Labels = Mapping[str, str]
Query = Mapping[str, str | int | bool | Sequence[str] | None]


class CommandOptions(TypedDict, total=False):
    """The fields of a `CommandSpec` besides its arguments."""

    env: dict[str, str]
    directory: str
    user: str
    timeout_ms: int
    stdin: bool
    terminal: models.TerminalSize


class TaskOptions(CommandOptions, total=False):
    """Those, and the other fields of a `TaskRequest`."""

    sandbox: models.SandboxSpec
    labels: dict[str, str]
    verify_diff: bool
    retries: int
    install: list[str]
    decoys: bool
    vet: models.VetRequest


class BundleOptions(TypedDict, total=False):
    message: str
    """The message of the commit that Hotcell adds."""
    squash: bool
    """Whether to make one commit of everything."""


class UsageOptions(TypedDict, total=False):
    start: datetime | str
    """A full hour, or a month or a day in UTC, as in `2030-01`."""
    end: datetime | str
    """The same. It is not included."""
    period: Literal["hour", "day", "month"]
    by_work: bool
    """Whether each task and sandbox gets rows of its own."""
    by_label: list[str]
    """The labels whose values get rows of their own."""
    labels: Labels
    """Only work that has all of these counts."""
    tenant: str


def route(*segments: str | int) -> str:
    """Joins a path below `/v1`. A name from the caller stays one segment."""
    if any(segment in ("", ".", "..") for segment in segments):
        raise ValueError("an id or a name is missing")
    return "".join("/" + quote(str(segment), safe=":") for segment in segments)


def present(**fields: object) -> dict[str, Any]:
    """Leaves out the fields that are `None`, so that the daemon's defaults apply."""
    return {name: value for name, value in fields.items() if value is not None}


def command_spec(argv: Argv, options: CommandOptions) -> dict[str, Any]:
    return {"argv": ["sh", "-c", argv] if isinstance(argv, str) else list(argv), **options}


def sandbox_spec(
    defaults: models.SandboxSpec, source: Source | None, spec: models.SandboxSpec | None
) -> dict[str, Any]:
    return {**defaults, **(source.spec if source else {}), **(spec or {})}


def task_request(
    argv: Argv, defaults: models.SandboxSpec, source: Source | None, options: TaskOptions
) -> dict[str, Any]:
    command = command_spec(argv, options)
    own = TaskOptions.__optional_keys__ - CommandOptions.__optional_keys__
    request = {name: command.pop(name) for name in sorted(own) if name in command}
    spec = sandbox_spec(defaults, source, options.get("sandbox"))
    return {**request, "command": command, "sandbox": spec}


def placement(defaults: models.SandboxSpec) -> dict[str, Any]:
    """Returns the defaults that also apply to the guests of builds and imports."""
    return present(trust=defaults.get("trust"), profile=defaults.get("profile"))


def usage_query(options: UsageOptions) -> Query:
    query = present(**options)
    for ours, theirs in (("start", "from"), ("end", "to")):
        time = query.pop(ours, None)
        query[theirs] = time.astimezone(UTC).isoformat() if isinstance(time, datetime) else time
    query["label"] = label_filter(query.pop("labels", None))
    return query


def label_filter(labels: Labels | None) -> list[str]:
    return [f"{name}={value}" for name, value in (labels or {}).items()]


def json_path(path: str | bytes) -> models.JsonPath:
    raw = os.fsencode(path)
    try:
        return {"path": raw.decode()}
    except UnicodeDecodeError:
        return {"path": raw.decode(errors="replace"), "path_base64": b64encode(raw).decode()}


def path_query(path: str | bytes) -> Query:
    encoded = json_path(path)
    exact = encoded.get("path_base64")
    return {"path_base64": exact} if exact else {"path": encoded["path"]}


def problem(response: httpx.Response) -> HotcellError:
    """Returns the exception for an error response, whose body has been read."""
    try:
        body = response.json()
        code, detail = body["code"], body["detail"]
    except (ValueError, KeyError, TypeError):
        return HotcellError(f"the server answered {response.status_code}; is it a Hotcell daemon?")
    wait = response.headers.get("retry-after", "")
    return error_for(code, detail, response.status_code, float(wait) if wait.isdigit() else None)
