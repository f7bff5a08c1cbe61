"""Builds the SDK's wheel from its sdist, and installs it in the directory that is named."""

import subprocess
import sys
import tempfile
from pathlib import Path

PROJECT = Path(__file__).resolve().parents[4] / "sdk/python"


def python(*arguments):
    subprocess.run([sys.executable, "-m", *arguments], cwd=PROJECT, check=True)


with tempfile.TemporaryDirectory() as built:
    offline = ["--no-index", "--no-cache-dir", "--disable-pip-version-check"]
    python("hatchling", "build", "--target", "sdist", "--directory", built)
    (sdist,) = Path(built).glob("*.tar.gz")
    python("pip", "wheel", *offline, "--no-build-isolation", "--no-deps", "-w", built, sdist)
    (wheel,) = Path(built).glob("*.whl")
    # This fails unless the tests' libraries are ones that the wheel asks for.
    python("pip", "install", *offline, "--dry-run", wheel)
    python("pip", "install", *offline, "--no-deps", "--target", sys.argv[1], wheel)
