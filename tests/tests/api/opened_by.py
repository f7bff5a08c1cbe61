"""Prints the tables of a database in which a key opens anything. Usage: KEY DATABASE"""

import base64
import json
import re
import sqlite3
import sys

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305

cipher = ChaCha20Poly1305(bytes(json.loads(sys.argv[1])))
database = sqlite3.connect(sys.argv[2])


def opens(text, owner):
    try:
        sealed = base64.b64decode(text)
        cipher.decrypt(sealed[:12], sealed[12:], owner.encode())
    except (InvalidTag, ValueError):
        return False
    return True


def is_opened(table):
    for tenant, *columns in database.execute(f"select tenant, record, job from {table}"):
        for text in re.findall(r'"([A-Za-z0-9+/=]{40,})"', " ".join(filter(None, columns))):
            if opens(text, tenant) or opens(text, "variables of a job"):
                return True
    return False


tables = ["commands", "evidence", "sandboxes", "services", "snapshots", "tasks", "webhooks"]
print(json.dumps([table for table in tables if is_opened(table)]))
