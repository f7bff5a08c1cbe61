"""Imports, sync, bundles and branches."""

import os
import subprocess
import unittest

from support import Case, allow, reconfigure, sh

import hotcell

COMMIT = "echo b > b && git add b && git commit -qm 'Add b' && echo new > a"


class Branches(Case):
    def task(self, repository, script=COMMIT):
        source = self.client.upload(repository, with_git=True, author="Agent <a@example.invalid>")
        return self.client.tasks.run(script, source).check()

    def test_commits_become_a_branch_and_nothing_else_changes_or_runs(self):
        repository = self.repository()
        task = self.task(repository)
        hook = repository / ".git/hooks/reference-transaction"
        hook.write_text(f"#!/bin/sh\ntouch {repository}/ran\n")
        hook.chmod(0o755)
        tip = task.branch(repository, "agent/one", message="The rest")
        self.assertEqual(sh("git rev-parse agent/one", repository).strip(), tip)
        log = sh("git log --format=%s agent/one; git log -1 --format=%an agent/one~", repository)
        self.assertEqual(log, "The rest\nAdd b\nfirst\nAgent\n")
        self.assertEqual(sh("git fsck --strict; git status -sb", repository), "## main\n")

        bare = self.directory(f"git clone -q --bare --single-branch file://{repository} .")
        task.branch(bare, "squashed", squash=True)
        self.assertEqual(sh("git rev-list --count squashed; git show squashed:a", bare), "2\nnew\n")

    def test_bad_input_makes_no_branch(self):
        repository = self.repository()
        bundle = self.task(repository).bundle()
        damaged = bundle[:-40] + bytes(40)
        unrelated = self.directory("git init -q")
        for kind, words, arguments in [
            (hotcell.BranchExists, "already has", (repository, "main", bundle)),
            (hotcell.GitError, "no valid name", (repository, "a..b", bundle)),
            (hotcell.GitError, "index-pack", (repository, "new", damaged)),
            (hotcell.GitError, "no git bundle", (repository, "new", b"junk")),
            (hotcell.GitError, "lacks the commit", (unrelated, "new", bundle)),
            (hotcell.GitError, "no git repository", (self.directory(), "new", bundle)),
        ]:
            with self.subTest(words), self.assertRaisesRegex(kind, words):
                hotcell.make_branch(*arguments)
        self.assertEqual(sh("git log --all --format=%s%d", repository), "first (HEAD -> main)\n")
        self.assertEqual(os.listdir(repository / ".git/objects/pack"), [])
        hotcell.make_branch(repository, "new", bundle)
        self.assertEqual(sh("git show new:b", repository), "b\n")
        self.assert_problem(hotcell.Conflict, "conflict", self.task(repository, "true").bundle)

    def test_a_session_whose_branch_exists_loses_nothing(self):
        repository = self.repository()
        source = self.client.upload(repository, with_git=True)
        with (
            self.assertRaises(hotcell.BranchExists),
            self.client.sandboxes.create(source) as sandbox,
        ):
            sandbox.exec(COMMIT).check()
            sandbox.diff().branch(repository, "main")
        sandbox.diff().branch(repository, "other")
        self.assertEqual(sh("git show other:a other~:b", repository), "new\nb\n")

    def test_a_sync_that_conflicts_needs_markers(self):
        repository = self.repository()
        sandbox = self.sandbox(self.client.upload(repository, with_git=True))
        sandbox.files.write("a", "ours\n")
        sh("echo theirs > a; git commit -qam theirs", repository)
        newer = self.client.upload(repository, with_git=True)
        self.assert_problem(hotcell.Conflict, "conflict", sandbox.sync, newer)
        self.assertEqual(sandbox.files.read("a"), b"ours\n")
        conflicts = sandbox.sync(newer, markers=True)["conflicts"]
        self.assertEqual([conflict["path"] for conflict in conflicts], ["a"])
        self.assertIn(b"<<<<<<<", sandbox.files.read("a"))
        self.assertEqual(sandbox.diff().record["base"], newer.base)


class Imports(Case):
    def test_archives(self):
        files = self.directory("mkdir d; echo a > d/a; head -c 600000 /dev/urandom > large")
        archives = self.directory(f"tar -C {files} -cf a.tar d large; gzip -k a.tar")
        expected = self.client.upload(files).base
        for archive in (archives / "a.tar", (archives / "a.tar.gz").read_bytes()):
            self.assertEqual(self.client.imports.archive(archive).base, expected)
        self.assertRaises(hotcell.InvalidRequest, self.client.imports.archive, b"junk" * 500)
        self.assertRaises(hotcell.SourceError, self.client.imports.archive, archives / "missing")

    def test_a_git_url(self):
        repository = self.repository("echo new > a; git commit -qam second")

        def answer(request):
            variables = {
                "GIT_PROJECT_ROOT": repository,
                "GIT_HTTP_EXPORT_ALL": 1,
                "REQUEST_METHOD": request.command,
                "PATH_INFO": request.path.partition("?")[0],
                "QUERY_STRING": request.path.partition("?")[2],
                "CONTENT_TYPE": request.headers.get("content-type", ""),
                "GIT_PROTOCOL": request.headers.get("git-protocol", ""),
            }
            environment = {name: str(value) for name, value in variables.items()} | os.environ
            backend = ["git", "http-backend"]
            body = subprocess.check_output(backend, input=request.body, env=environment)
            return b"HTTP/1.0 200 OK\r\n" + body

        # A guest's loopback is its own, so it reaches this server as the daemon's proxy.
        reconfigure(f"[egress]\nupstream_proxy = '{self.serve(answer)}'\nupstream_resolves = true")
        url, fetch = "http://git.test:80/.git", self.client.imports.git
        sh("hotcell tenant set default --disallow '*:*'")
        self.assert_problem(hotcell.Forbidden, "forbidden", fetch, url)
        allow(url)
        self.assertRaisesRegex(hotcell.InvalidRequest, "https", fetch, url, token="in the clear")
        for depth, subjects in [(1, b"second\n"), ("full", b"second\nfirst\n")]:
            source = fetch(url, "main", with_git=True, depth=depth)
            self.assertEqual(source.commit, sh("git rev-parse HEAD", repository).strip())
            self.assertEqual(self.client.tasks.run("git log --format=%s", source).stdout, subjects)


unittest.main()
