"""The generated files match the daemon. With UPDATE_GOLDEN=1, this writes them anew.

It does not use the SDK, which may not even load while they are stale.
"""

import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

GENERATE = Path(__file__).resolve().parents[4] / "sdk/generate.py"


class Generated(unittest.TestCase):
    def test_no_file_is_stale(self):
        document = Path(self.enterContext(tempfile.TemporaryDirectory()), "openapi.json")
        curl = ["curl", "-fsS", "--unix-socket", os.environ["HOTCELL_HOME"] + "/run/api.sock"]
        subprocess.check_call([*curl, "-o", document, "http://localhost/v1/openapi.json"])
        check = [] if os.environ.get("UPDATE_GOLDEN") else ["--check"]
        subprocess.check_call([sys.executable, GENERATE, *check, document])


unittest.main()
