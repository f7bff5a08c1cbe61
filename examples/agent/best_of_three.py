#!/usr/bin/env python3
"""Tries three fixes side by side, each in a fork of one sandbox, and keeps one whose tests pass."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

TESTS = "sh test.sh"


def propose(failure: str) -> list[str]:
    """Ask your model here. These are three guesses for examples/greeter."""
    return [f"sed -i s/Helo/{word}/ greet.sh" for word in ("Hallo", "Hello", "Help")]


def hotcell(*arguments: str) -> str:
    return subprocess.check_output(["hotcell", *arguments], text=True).strip()


def shell(sandbox: str, script: str) -> subprocess.CompletedProcess[str]:
    command = ["hotcell", "sandbox", "exec", sandbox, "--timeout", "5m", "--", "sh", "-ec", script]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, errors="replace")


def passes(fork: str, fix: str) -> bool:
    passed = shell(fork, f"{fix}\n{TESTS}").returncode == 0
    print(f"{'passed' if passed else 'failed'}: {fix}\n", end="")
    return passed


def main(repository: str) -> None:
    original, forks = hotcell("sandbox", "create", "--repo", repository), []
    try:
        before = shell(original, TESTS)
        if before.returncode == 0:
            print("the tests pass already")
            return
        fixes = propose(before.stdout)
        # A fork has the original's files and processes, so nothing is installed or built again.
        forks = hotcell("sandbox", "fork", original, "--count", str(len(fixes))).split()
        with ThreadPoolExecutor() as threads:
            winners = [fork for fork, won in zip(forks, threads.map(passes, forks, fixes)) if won]
        if not winners:
            sys.exit(f"no attempt passed, so {repository} is as it was")
        hotcell("apply", winners[0], repository)
    finally:
        hotcell("sandbox", "rm", original, *forks)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(f"usage: {sys.argv[0]} REPOSITORY")
    try:
        main(sys.argv[1])
    except subprocess.CalledProcessError as error:
        sys.exit(error.returncode)  # Hotcell has said why.
