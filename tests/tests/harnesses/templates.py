"""E2B's template API, through its SDK."""

import os
import pathlib
import tempfile
import unittest

import e2b
from common import PATIENCE, as_owner, create, fetch, out
from e2b import Template

IMAGE = f"{os.environ['REGISTRY']}/shell"
SIZE = {"cpu_count": 1, "memory_mb": 256, "request_timeout": PATIENCE}


def context(files):
    top = pathlib.Path(tempfile.mkdtemp())
    for name, content in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(content)
    return top


def build(template, name, **options):
    log = []
    info = Template.build(template, name, on_build_logs=log.append, **SIZE, **options)
    return info, "\n".join(entry.message for entry in log)


def run(name, script):
    with create(name) as sandbox:
        return out(sandbox, script)


class Templates(unittest.TestCase):
    def test_a_template_is_built_cached_tagged_listed_and_deleted(self):
        files = context({"app/a.txt": "a", "app/sub/b.txt": "b", "one.sh": "1", "two.sh": "2"})

        def recipe():
            return (
                Template(file_context_path=files)
                .from_image(IMAGE)
                .set_envs({"TOKEN": "for the build", "PATH": "/srv/bin:$PATH"})
                .set_workdir("/srv")
                .copy("app", "copied")
                .copy("app/a.txt", "/srv/renamed", user="root", mode=0o604)
                .copy("*.sh", "bin")
                .run_cmd('echo "$TOKEN by $(id -un) in $PWD" | tee made')
                .set_start_cmd("echo $TOKEN > /tmp/started", e2b.wait_for_file("/tmp/started"))
            )

        first, log = build(recipe(), "My_App:v1.0", tags=["default"])
        self.assertIn("for the build by user in /srv", log)
        self.assertEqual((first.template_id, first.tags), ("my_app", ["default", "v1.0"]))
        look = "echo $(id -un) $PWD $OF_IMAGE ${TOKEN-unset} ${PATH%%:*} $(cat /tmp/started)"
        look += "; find . -type f | sort | xargs stat -c '%n %U'; stat -c %a renamed"
        expected = ["user /srv yes unset /srv/bin for the build"]
        expected += [f"./{name} user" for name in ["bin/one.sh", "bin/two.sh", "copied/a.txt"]]
        expected += ["./copied/sub/b.txt user", "./made user", "./renamed root", "604"]
        self.assertEqual(run("my_app", look).splitlines(), expected)

        (files / "two.sh").write_text("changed")
        second, log = build(recipe(), "my_app:v2")
        self.assertRegex(log, r"(?s)Skipping upload of 'app'.*CACHED \[4\] COPY.*\n\[5\] COPY")
        for name, content in [("v1.0", "2"), (second.build_id, "changed")]:
            self.assertEqual(run(f"my_app:{name}", "cat bin/two.sh"), content)

        assigned = Template.assign_tags("my_app:v2", ["default", "stable"])
        Template.remove_tags("my_app", "v2")
        tags = {tag.tag: tag.build_id for tag in Template.get_tags("my_app")}
        ids = {"default": second.build_id, "stable": second.build_id, "v1.0": first.build_id}
        self.assertEqual((tags, assigned.build_id), (ids, second.build_id))
        self.assertEqual([it.template_id for it in Template.list().next_items()], ["my_app"])
        self.assertEqual(Template.get_info("my_app").template_id, "my_app")
        builds = Template.list_builds("my_app", tags=["v1.0"]).next_items()
        self.assertEqual([it.build_id for it in builds], [first.build_id])
        with self.assertRaisesRegex(Exception, "tag 'v2' does not exist for template 'my_app'"):
            create("my_app:v2")

        stranger = as_owner("key", "create", "--tenant", "stranger", "--scope", "admin")["key"]
        self.assertFalse(Template.exists("my_app", api_key=stranger))
        self.assertFalse(Template.delete("my_app", api_key=stranger))
        self.assertRaisesRegex(Exception, "404", Template.get_build_status, first, api_key=stranger)

        self.assertEqual([Template.delete("my_app") for _ in range(2)], [True, False])
        self.assertFalse(Template.exists("my_app"))
        self.assertRaisesRegex(Exception, "template 'my_app' not found", create, "my_app")

    def test_a_failed_build_names_its_step_and_the_old_one_goes_on(self):
        def start():
            return Template().from_image(IMAGE)

        build(start().run_cmd("echo old > ~/file"), "steady")
        twin = Template().from_image(f"{os.environ['REGISTRY']}/twin")
        for words, template in [
            (r"(?s)\[1\] RUN.*exited with 3.*last words", twin.run_cmd("echo last words; exit 3")),
            ("has no `latest`", Template().from_image(f"{os.environ['REGISTRY']}/absent")),
            ("cannot pull the image", Template().from_image("10.9.0.2/shell")),
            ("cannot pull the image", Template().from_image("127.0.0.1:7070/shell")),
            ("template 'absent' not found", Template().from_template("absent")),
            ("AWS", Template().from_aws_registry("a.test/a", "id", "key", "region")),
        ]:
            self.assertRaisesRegex(e2b.BuildException, words, build, template, "steady")
        self.assertRaisesRegex(e2b.BuildException, "built-in", build, start(), "base")
        self.assertEqual(fetch("/template-files/builder?hash=a&pass=b", "PUT", b"")[0], 401)

        as_owner("tenant", "set", "builder", "--disallow", "*:*")
        self.addCleanup(as_owner, "tenant", "set", "builder", "--allow", "*:*")
        self.assertRaisesRegex(e2b.BuildException, "cannot pull", build, start(), "steady")
        self.assertEqual(run("steady", "cat file"), "old")
        Template.delete("steady")


unittest.main(verbosity=2)
