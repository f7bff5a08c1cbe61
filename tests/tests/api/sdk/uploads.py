"""Reading a directory. The CLI is the judge of its tree, and git in a guest of its `.git`."""

import json
import os
import unittest
from unittest import mock

from support import Case, sh

import hotcell
from hotcell._source import read_source
from hotcell._source.objects import Objects
from hotcell._source.packs import Packer

ODD_FILES = r"""
mkdir -p empty deep/er .GIT; echo x > deep/er/file; echo x > .GIT/hidden; : > nothing
echo x > tool; chmod 700 tool; echo x > group-only; chmod 654 group-only
ln -s /etc outside; ln -s deep inside; ln -s gone dangling; mkfifo pipe
echo x > "$(printf 'not\377utf8')"; echo x > "$(printf 'new\nline')"; echo x > ':é *'
head -c 700000 /dev/urandom > large
"""
IGNORED_FILES = """
mkdir -p build/empty logs src/lib; printf 'build/\\n*.log\\n!keep.log\\n' > .gitignore
for name in build/out logs/a.log logs/keep.log src/lib/b.log src/lib/c src/d.tmp forced.log \
    private global; do echo x > $name; done
echo '*.tmp' > src/.gitignore; echo private > .git/info/exclude; git add -f forced.log
echo global > .git/my-ignore; git config core.excludesFile "$PWD/.git/my-ignore"
"""
LONG_HISTORY = b"".join(
    b"commit refs/heads/main\ncommitter T <t@example.invalid> %d +0000\ndata 0\n"
    b"M 644 inline a\ndata 5\n%04d\n\n" % (1_700_000_000 + number, number)
    for number in range(1500)
)


class Trees(Case):
    def assert_as_the_cli(self, directory):
        source = self.client.upload(directory)
        # This works only if the SDK has stored it all.
        self.client.request("GET", f"trees/{source.base}/changes")
        theirs = json.loads(sh("hotcell upload --json", directory))
        self.assertEqual(source.base, theirs["tree"])
        no_rules, sha1 = {"subdirectory": "", "files": []}, {"object_format": "sha1"}
        rules = no_rules | theirs["sandbox"].get("ignore_rules", {})
        self.assertEqual(source.ignore_rules or no_rules, rules)
        self.assertEqual(source.origin or sha1, theirs["sandbox"].get("origin", sha1))
        return source

    def test_plain_directories(self):
        self.assert_as_the_cli(self.directory())
        source = self.assert_as_the_cli(self.directory(ODD_FILES + "echo tool > .gitignore"))
        self.assertRegex(source.notices[0], "pipe.* is left out")

    def test_a_working_tree_and_its_subdirectories(self):
        top = self.repository(ODD_FILES + IGNORED_FILES)
        for name in ("", "src", "src/lib", "build", "build/empty", "logs", "empty", "inside"):
            with self.subTest(name):
                self.assert_as_the_cli(top / name)

    def test_tracked_paths_that_are_gone_or_of_another_kind(self):
        script = """mkdir b c; touch b/x c/x d e; git add .; rm -r a b c d e
            mkdir a e; touch a/inner b; ln -s /etc c"""
        self.assert_as_the_cli(self.repository(script))

    def test_nested_repositories_submodules_and_worktrees(self):
        inner = self.repository("echo '*.o' > .gitignore; git add .; git commit -qm rules")
        top = self.repository(f"""
            for name in present absent; do
                git -c protocol.file.allow=always submodule -q add {inner} $name
            done
            git commit -qm more; git submodule -q deinit absent; git clone -q {inner} nested
            touch present/x.o present/new nested/x.o absent/stray; git init -q new""")
        self.assertIn("not checked out", self.assert_as_the_cli(top).notices[0])
        linked = self.directory(f"git -C {top} worktree add -q $PWD/linked; touch loose")
        for directory in (top / "present", top / "absent", linked, linked / "linked"):
            with self.subTest(directory.name):
                self.assert_as_the_cli(directory)

    def test_other_kinds_of_repository(self):
        self.assert_as_the_cli(self.directory("git init -q --object-format=sha256; touch a"))
        self.assert_as_the_cli(self.repository("git config core.ignoreCase true; mv a A"))

    def test_a_file_that_is_no_list_of_rules_is_not_sent_as_one(self):
        secret = self.directory("echo hunter2 > id_rsa") / "id_rsa"
        source = self.assert_as_the_cli(self.repository(f"git config core.excludesFile {secret}"))
        self.assertNotIn("hunter2", repr(source))

    def test_a_file_that_changes_is_an_error(self):
        directory = self.directory("echo old > a")
        source, objects = read_source(directory, None, self.directory())
        (directory / "a").write_text("new\n")
        with self.assertRaisesRegex(hotcell.SourceError, "changed while it was read"):
            list(objects.pack(objects.children([source.base])))

    def test_bad_input(self):
        plain, repository = self.directory("touch file"), self.repository("mkdir sub")
        unborn, orphan = self.directory("git init -q"), self.directory("echo 'gitdir: x' > .git")
        for kind, words, directory, options in [
            (hotcell.SourceError, "No such file", plain / "missing", {}),
            (hotcell.SourceError, "Not a directory", plain / "file", {}),
            (hotcell.GitError, "is not there", orphan, {}),
            (hotcell.SourceError, "top of a git", plain, {"with_git": True}),
            (hotcell.SourceError, "top of a git", repository / "sub", {"with_git": True}),
            (hotcell.SourceError, "needs a commit", unborn, {"with_git": True}),
            (ValueError, "needs `with_git`", repository, {"depth": 1}),
            (ValueError, "needs `with_git`", repository, {"author": "A <a@example.invalid>"}),
            (ValueError, "from 1", repository, {"with_git": True, "depth": 0}),
            (ValueError, "NAME <EMAIL>", repository, {"with_git": True, "author": "a\n[x] <b>"}),
        ]:
            with self.subTest(words), self.assertRaisesRegex(kind, words):
                self.client.upload(directory, **options)


class GitDirs(Case):
    def in_guest(self, repository, script, **options):
        source = self.client.upload(repository, with_git=True, **options)
        checked = f"git fsck --strict --no-dangling >&2 && {script}"
        return self.client.tasks.run(checked, source).check().stdout.decode()

    def test_history_is_as_at_home(self):
        repository = self.repository("""
            git tag -am one v1; git -c advice.nestedTag=false tag -am two outer v1; git tag light
            git checkout -qb side; echo b > b; git add b; git commit -qm side; git checkout -q main
            echo new > a; git commit -qam second; git merge -q --no-edit side
            git checkout -qb unrelated; git commit -q --allow-empty -m x; git tag -am x far
            git checkout -q main; echo dirty >> b""")
        script = "git log --graph --stat; git blame a; git describe --match v1; git status -sb"
        self.assertEqual(self.in_guest(repository, script), sh(script, repository))
        refs = self.in_guest(repository, "git for-each-ref --format='%(refname:short)'")
        self.assertEqual(refs.split(), ["main", "light", "outer", "v1"])
        subjects = self.in_guest(repository, "git log --format=%s", depth=1)
        self.assertEqual(subjects, "Merge branch 'side'\n")

    def test_depth_and_the_cost_of_a_new_commit(self):
        repository = self.directory("git init -qb main")
        sh("git fast-import --quiet; git reset -q --hard", repository, LONG_HISTORY)

        def count(directory, **options):
            return int(self.in_guest(directory, "git rev-list --count HEAD", **options))

        self.assertEqual(count(repository, depth=40), 40)
        self.assertIn(count(repository), range(500, 1500))
        self.assertEqual(count(self.directory(f"git clone -q --depth 3 file://{repository} .")), 3)
        self.assertEqual(count(repository, depth="full"), 1500)

        dates = "GIT_AUTHOR_DATE='1800000000 +0000' GIT_COMMITTER_DATE='1800000000 +0000'"
        sh(f"echo new > a; {dates} git commit -qam new", repository)
        sent, pack = [], Objects.pack

        def measured(*arguments):
            sent.extend(pack(*arguments))
            return iter(sent)

        with (
            mock.patch.object(Objects, "pack", measured),
            mock.patch.object(Packer, "_write", autospec=True, side_effect=Packer._write) as write,
        ):
            self.client.upload(repository, with_git=True, depth="full")
        self.assertEqual(write.call_count, 1)
        # Most of this is the list of packs. The whole history is over 300 KB.
        self.assertIn(sum(map(len, sent)), range(1, 30_000))

    def test_history_that_the_daemon_lacks_is_packed_again(self):
        repository = self.repository("echo lost > a; git commit -qam second")
        with mock.patch.object(Objects, "pack", side_effect=KeyboardInterrupt):
            self.assertRaises(KeyboardInterrupt, self.client.upload, repository, with_git=True)
        self.assertEqual(self.in_guest(repository, "git log --format=%s"), "second\nfirst\n")

    def test_detached_sha256_sparse_and_partial_clones_are_clean(self):
        origin = self.repository("""mkdir d; echo b > d/b; echo new > a; git add .
            git commit -qm second; git config uploadpack.allowFilter true""")
        sha256 = "git init -q --object-format=sha256; touch a; git add a; git commit -qm first"
        for script in (
            f"git clone -q {origin} .; git checkout -q --detach HEAD~",
            f"git clone -q {origin} .; git sparse-checkout set --sparse-index none",
            f"git clone -q -c core.autocrlf=true {origin} .",
            f"git clone -q --filter=blob:none file://{origin} .",
            sha256,
        ):
            with self.subTest(script):
                clone = self.directory(script)
                said = self.in_guest(clone, "git status --short && git rev-parse HEAD")
                self.assertEqual(said, sh("git rev-parse HEAD", clone))

    def test_nothing_of_the_repository_runs_or_is_sent(self):
        ran = self.directory() / "ran"
        repository = self.repository(f"""
            echo 'a filter=odd diff=odd' > .gitattributes; git add .; git commit -qm second
            printf '#!/bin/sh\\ntouch {ran}\\n' > .git/program; chmod +x .git/program
            for hook in post-index-change reference-transaction; do
                cp .git/program .git/hooks/$hook
            done
            git remote add origin https://me:hunter2@example.invalid/x; touch a
            for key in core.fsmonitor core.pager filter.odd.clean filter.odd.smudge \
                diff.odd.textconv credential.helper; do git config $key $PWD/.git/program; done""")
        script = "ls .git; cat .git/config; git commit -q --allow-empty -m x; git log -1"
        with mock.patch.dict(os.environ, GIT_DIR="/nowhere"):
            said = self.in_guest(repository, script, author='A "B" C <a@example.invalid>')
        self.assertFalse(ran.exists())
        names = ["HEAD", "config", "index", "objects", "packed-refs", "refs", "[core]"]
        self.assertEqual(said.split()[:7], names)
        self.assertNotRegex(said, "hunter2|program")
        self.assertIn('Author: A "B" C <a@example.invalid>', said)
        sh("git status", repository)
        self.assertTrue(ran.exists())


unittest.main()
