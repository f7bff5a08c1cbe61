#!/usr/bin/env python3
"""One session of a coding platform: from a repository to a branch, a bill and a webhook."""

import argparse
import subprocess
import uuid
from pathlib import Path
from queue import Queue

import project
from receiver import receive_events

import hotcell
from hotcell.models import SandboxSpec, TenantEvent

AUTHOR = "Agent <agent@example.com>"
BRANCH = "agent/fix-greeting"
INSTALL = "pip install --quiet --no-index --find-links vendor --target .deps -r requirements.txt"
TEST = "PYTHONPATH=.deps python3 -m unittest"


def work(sandbox: hotcell.Sandbox) -> None:
    """Stands in for the agent."""
    sandbox.exec(INSTALL).check()
    print("the tests exit with", sandbox.exec(TEST).exit_code)
    blamed = sandbox.exec("git log -1 --format=%s -SHelo -- greet.py").check()
    print("the typo came with:", blamed.stdout.decode().strip())

    code = sandbox.files.read("greet.py").decode()
    sandbox.files.write("greet.py", code.replace("Helo", "Hello"))
    sandbox.exec(f"{TEST} && git commit --all --message 'Fix the greeting'").check()
    sandbox.files.write("CHANGES", "The greeting is spelled right.\n")
    sandbox.exec("git add CHANGES && git commit --message 'Note the fix'").check()


def run_session(client: hotcell.Client, repository: Path, session: str, restart: str) -> str:
    """Leaves the agent's work as a branch, and returns the id of its sandbox."""
    source = client.upload(repository, with_git=True, author=AUTHOR)
    with client.sandboxes.create(source, labels={"session": session}) as sandbox:
        work(sandbox)

        project.commit(repository, "Add a README", {"README": "Greets people.\n"})
        sandbox.sync(client.upload(repository, with_git=True, author=AUTHOR))
        print("upstream brought:", sandbox.files.read("README").decode().strip())

        sandbox.pause()
        subprocess.run(restart, shell=True, check=True)
        print("after the restart, the sandbox is", sandbox.refresh().record["state"])
        print("the tests exit with", sandbox.resume().exec(TEST).exit_code)

    sandbox.diff().branch(repository, BRANCH)
    sandbox.remove()
    return sandbox.id


def print_bill(client: hotcell.Client, session: str) -> None:
    rows = client.usage.rows(labels={"session": session})
    running = sum(row["running_seconds"] for row in rows)
    paused = sum(row["paused_seconds"] for row in rows)
    cpu = sum(row["cpu_seconds"] for row in rows)
    print(f"usage: {running:.3f} s running, {paused:.3f} s paused, {cpu:.3f} s of CPU")


def print_events(events: Queue[TenantEvent], sandbox: str) -> None:
    while True:
        event = events.get(timeout=120)
        if event.get("sandbox") == sandbox:
            print("webhook:", event["event"])
            if event["event"] == "sandbox.ended":
                return


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", type=Path, help="a new directory for the project")
    parser.add_argument("--restart", required=True, help="a command that restarts the daemon")
    parser.add_argument("--container", action="store_true", help="use no microVM")
    arguments = parser.parse_args()
    container: SandboxSpec = {"profile": "container", "trust": "internal"}
    repository, session = arguments.repository, uuid.uuid4().hex

    project.create(repository)
    with (
        hotcell.Client(defaults=container if arguments.container else None) as client,
        receive_events(client) as events,
    ):
        sandbox = run_session(client, repository, session, arguments.restart)
        print_bill(client, session)
        print_events(events, sandbox)
    project.git(repository, "merge", "--quiet", "--no-ff", "--no-edit", BRANCH)
    print(project.git(repository, "log", "--graph", "--format=%s (%an)"), end="")


if __name__ == "__main__":
    main()
