"""The customer's side: a repository with history and a dependency, and a colleague who commits."""

import subprocess
import zipfile
from pathlib import Path

GREET = 'def greet(name):\n    return f"Helo, {name}"\n'
TEST = """\
import unittest

from greet import greet
from shout import shout


class Greeting(unittest.TestCase):
    def test_it_can_be_shouted(self):
        self.assertEqual(shout(greet("you")), "HELLO, YOU!")
"""
# The dependency is vendored, so that the example needs no network.
WHEEL = {
    "shout.py": 'def shout(text):\n    return text.upper() + "!"\n',
    "shout-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: shout\nVersion: 1.0\n",
    "shout-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "shout-1.0.dist-info/RECORD": "",
}


def git(repository: Path, *arguments: str) -> str:
    identity = ["-c", "user.name=Colleague", "-c", "user.email=colleague@example.com"]
    command = ["git", "-C", str(repository), *identity, *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def commit(repository: Path, message: str, files: dict[str, str]) -> None:
    for name, text in files.items():
        (repository / name).write_text(text)
    git(repository, "add", "--all")
    git(repository, "commit", "--quiet", "--message", message)


def create(repository: Path) -> None:
    repository.mkdir(parents=True)
    git(repository, "init", "--quiet", "--initial-branch", "main")
    commit(repository, "Greet", {"greet.py": GREET, ".gitignore": ".deps/\n__pycache__/\n"})
    (repository / "vendor").mkdir()
    with zipfile.ZipFile(repository / "vendor/shout-1.0-py3-none-any.whl", "w") as wheel:
        for name, text in WHEEL.items():
            wheel.writestr(name, text)
    commit(repository, "Depend on shout", {"requirements.txt": "shout==1.0\n"})
    commit(repository, "Test the greeting", {"test_greet.py": TEST})
