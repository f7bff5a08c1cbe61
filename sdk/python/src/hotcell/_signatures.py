"""Checks deliveries of webhooks, which are signed as Standard Webhooks says."""

import hmac
import json
import time
from base64 import b64decode, b64encode
from collections.abc import Iterable
from typing import Protocol

from . import models
from .errors import InvalidSignature


class Headers(Protocol):
    def items(self) -> Iterable[tuple[str, str]]: ...


def verify_webhook(
    secret: str, headers: Headers, body: bytes, *, tolerance: float = 300
) -> models.TenantEvent:
    """Returns the event in a delivery, or raises `InvalidSignature`.

    `body` must be the bytes as they arrived. `tolerance` is how many seconds the delivery's time
    may differ from this machine's.
    """
    key = b64decode(secret.removeprefix("whsec_"), validate=True)
    if not key:
        raise ValueError("the webhook's secret is empty")
    found = {name.lower(): value for name, value in headers.items()}
    try:
        id, timestamp = found["webhook-id"], found["webhook-timestamp"]
        signatures, age = found["webhook-signature"].split(), time.time() - int(timestamp)
        signed = f"{id}.{timestamp}.".encode() + body
    except (KeyError, ValueError, OverflowError) as error:
        raise InvalidSignature("a header of the delivery is missing or malformed") from error
    expected = "v1," + b64encode(hmac.digest(key, signed, "sha256")).decode()
    if not any(it.isascii() and hmac.compare_digest(it, expected) for it in signatures):
        raise InvalidSignature("the delivery is not signed with this secret")
    if abs(age) > tolerance:
        raise InvalidSignature("the delivery's time is too far from this machine's")
    event: models.TenantEvent = json.loads(body)
    return event
