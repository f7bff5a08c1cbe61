"""Usage: verify_receipt.py RECEIPT KEY. Prints the statement, if securesystemslib verifies it."""

import json
import sys
from pathlib import Path

from cryptography.hazmat.primitives.serialization import load_pem_public_key
from securesystemslib.dsse import Envelope
from securesystemslib.signer import SSlibKey

envelope = Envelope.from_dict(json.loads(Path(sys.argv[1]).read_text()))
public = load_pem_public_key(Path(sys.argv[2]).read_bytes())
envelope.verify([SSlibKey.from_crypto(public, keyid) for keyid in envelope.signatures], 1)
sys.stdout.buffer.write(envelope.payload)
