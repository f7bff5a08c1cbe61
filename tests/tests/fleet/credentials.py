"""Writes user.creds, and prints the configuration of a NATS server in operator mode that takes it."""

import base64
import binascii
import json
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey


def checked(raw):
    summed = raw + binascii.crc_hqx(raw, 0).to_bytes(2, "little")
    return base64.b32encode(summed).decode().rstrip("=")


def url_safe(raw):
    return base64.urlsafe_b64encode(raw).decode().rstrip("=")


class Key:
    def __init__(self, letter):
        self.private, kind = Ed25519PrivateKey.generate(), ord(letter) - ord("A")
        self.public = checked(bytes([kind << 3]) + self.private.public_key().public_bytes_raw())
        start = bytes([18 << 3 | kind >> 2, (kind & 3) << 6])
        self.seed = checked(start + self.private.private_bytes_raw())

    def issue(self, subject, **claims):
        head = {"typ": "JWT", "alg": "ed25519-nkey"}
        body = {"iss": self.public, "sub": subject.public, "nats": {"version": 2, **claims}}
        text = ".".join(url_safe(json.dumps(part).encode()) for part in (head, body))
        return f"{text}.{url_safe(self.private.sign(text.encode()))}"


operator, system, account, user = map(Key, "OAAU")
free = dict.fromkeys(["subs", "data", "payload"], -1)
storage = dict.fromkeys(["conn", "mem_storage", "disk_storage", "streams", "consumer"], -1)
accounts = {
    system.public: operator.issue(system, type="account"),
    account.public: operator.issue(account, type="account", limits=free | storage),
}
blocks = {"NATS USER JWT": account.issue(user, type="user", **free), "USER NKEY SEED": user.seed}
Path("user.creds").write_text(
    "".join(
        f"-----BEGIN {name}-----\n{it}\n------END {name}------\n" for name, it in blocks.items()
    )
)
print(f"operator: '{operator.issue(operator, type='operator')}'\nsystem_account: {system.public}")
print(f"resolver: MEMORY\nresolver_preload: {json.dumps(accounts)}")
