"""What is written by hand fits the API's types: errors, arguments and the manual."""

import json
import re
import typing
import unittest
from importlib.metadata import version
from pathlib import Path

from support import CHECKOUT, Case, sh

import hotcell
from hotcell import _requests, models
from hotcell.errors import error_for


class Types(Case):
    def test_the_versions_are_the_daemons(self):
        package = json.loads((CHECKOUT / "sdk/typescript/package.json").read_text())
        self.assertEqual(
            {version("hotcell"), package["version"]}, {self.client.status()["version"]}
        )

    def test_each_code_has_a_class_unless_hotcell_itself_failed(self):
        codes = typing.get_args(models.Code)
        plain = [code for code in codes if type(error_for(code, "")) is hotcell.ApiError]
        self.assertEqual(plain, ["object_damaged", "internal"])

    def test_the_keyword_arguments_are_the_requests_fields(self):
        def fields(*kinds):
            return {name for kind in kinds for name in kind.__annotations__}

        argv = {"argv", "argv_base64"}
        for ours, theirs, positional in [
            (_requests.CommandOptions, [models.CommandSpec], argv),
            (_requests.TaskOptions, [models.CommandSpec, models.TaskRequest], argv | {"command"}),
            (_requests.BundleOptions, [models.BundleRequest], {"branch"}),
        ]:
            self.assertEqual(fields(ours) | positional, fields(*theirs))

    def test_the_wheel_is_typed_and_the_manuals_code_fits_it(self):
        self.assertTrue(Path(hotcell.__file__).with_name("py.typed").exists())
        blocks = re.findall(r"```python\n(.*?)```", (CHECKOUT / "docs/sdk.md").read_text(), re.S)
        directory = self.directory()
        (directory / "manual.py").write_text("".join(blocks) + "client.tasks.run('true', usr='')\n")
        said = sh("mypy --strict --cache-dir /dev/null manual.py || true", directory)
        self.assertIn('Unexpected keyword argument "usr"', said)
        self.assertIn("Found 1 error", said)


unittest.main()
