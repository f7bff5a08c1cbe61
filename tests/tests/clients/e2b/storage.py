"""Volumes, repositories and profiles, on a daemon without microVMs."""

import json
import subprocess
import tempfile
import unittest

from common import create, out
from e2b import Volume


class Volumes(unittest.TestCase):
    def test_files_pass_between_the_volumes_routes_and_its_sandboxes(self):
        volume = Volume.create("notes")
        volume.make_dir("/deep/er", force=True)
        volume.write_file("/deep/größe", "one\n")
        volume.write_file("/run", b"#!/bin/sh\necho ran", mode=0o755)
        writer = create(volume_mounts={"/data": volume})
        script = "/data/run; echo two >> /data/deep/größe; rmdir /data/deep/er"
        self.assertEqual(out(writer, script), "ran")
        for call in [lambda: create(volume_mounts={"/d": "notes"}), lambda: volume.remove("/run")]:
            self.assertRaisesRegex(Exception, "one writer", call)
        writer.kill()

        again = Volume.connect(volume.volume_id)
        self.assertEqual(again.read_file("/deep/größe"), "one\ntwo\n")
        again.remove("/run")
        self.assertEqual([it.path for it in again.list("/", depth=2)], ["/deep", "/deep/größe"])
        self.assertEqual((again.get_info("/deep/größe").size, again.exists("/run")), (8, False))
        self.assertEqual([it.name for it in Volume.list()], ["notes"])
        other = Volume.create("other")
        self.assertRaises(Exception, Volume("notes", "notes", token=other.token).list, "/")
        self.assertEqual([Volume.destroy("notes"), Volume.destroy("notes")], [True, False])


class Metadata(unittest.TestCase):
    def test_it_brings_a_repository_with_its_history_and_picks_a_profile(self):
        with tempfile.TemporaryDirectory() as directory:
            git = "git -c user.name=a -c user.email=a@example.invalid"
            script = f"git init -q; echo one > a; git add a; {git} commit -qm first"
            subprocess.run(script, shell=True, cwd=directory, check=True)
            upload = ["hotcell", "upload", "--json", "--with-git", "--repo", directory]
            tree = json.loads(subprocess.check_output(upload))["sandbox"]
        repository = {"hotcell.repository": tree["base"], "hotcell.git_dir": tree["git_dir"]}
        for profile in ["container", "gvisor"]:
            sandbox = create(metadata=repository | {"hotcell.profile": profile})
            self.assertEqual(out(sandbox, "cd /workspace; git log --format=%s"), "first")
            show = ["hotcell", "sandbox", "show", "--json", sandbox.sandbox_id]
            self.assertEqual(json.loads(subprocess.check_output(show))["profile"], profile)
            sandbox.kill()


unittest.main(verbosity=2)
