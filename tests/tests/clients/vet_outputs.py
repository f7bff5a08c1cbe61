"""Runs the example workflow's scripts as GitHub's runner would, and judges what they write.

The arguments are the two commits, and the text that the change has put into a file's name.
"""

import base64
import json
import os
import re
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import cmarkgfm
import jsonschema
import yaml

BASE, HEAD, MARKUP = sys.argv[1:]
TEMP, ACTION = Path(os.environ["RUNNER_TEMP"]), Path(".github/actions/hotcell-vet").absolute()
SCHEMA = "@microsoft/jest-sarif/lib/schemas/sarif-2.1.0-rtm.5.json"
context = {
    "github.token": "token-of-the-job",
    "github.event.pull_request.base.sha": BASE,
    "github.event.pull_request.head.sha": HEAD,
}


def expand(text):
    return re.sub(r"\$\{\{ (\S+) \}\}", lambda found: context[found[1]], text)


def run(step):
    variables = {name: expand(value) for name, value in step["env"].items()} | {
        "GITHUB_ACTION_PATH": str(ACTION),
        "GITHUB_OUTPUT": str(TEMP / "output"),
        "GITHUB_STEP_SUMMARY": str(TEMP / "summary"),
        "GITHUB_TOKEN": context["github.token"],
    }
    command = ["bash", "-eo", "pipefail", "-c", step["run"]]
    return subprocess.run(command, env=os.environ | variables, text=True, capture_output=True)


_, fetch, vet, *_ = yaml.safe_load(Path(".github/workflows/vet.yml").read_text())["jobs"]["vet"][
    "steps"
]
run(fetch).check_returncode()
action = yaml.safe_load((ACTION / "action.yml").read_text())
assert vet["with"].keys() <= action["inputs"].keys()
given = {"command": "sh test", "install": "true"}
for name, about in action["inputs"].items():
    context[f"inputs.{name}"] = given.get(name, expand(about.get("default", "")))
step = run(action["runs"]["steps"][0])
assert step.returncode == 1, step
outputs = dict(line.split("=", 1) for line in (TEMP / "output").read_text().splitlines())
files = Path(outputs["directory"])
assert outputs["status"] == "1"

# The runner reads a command from the start of a line, and `##[` from anywhere.
log = step.stdout + step.stderr
commands = [line for line in log.splitlines() if line.lstrip().startswith("::")]
stop, resume, annotation = commands
assert resume == f"::{stop.removeprefix('::stop-commands::')}::"
assert annotation.startswith("::error title=Hotcell credentials.lookup::"), annotation
assert "##[" not in log and "%250A" in annotation and "\n| 0\n" in log, log
assert all("token-of-the-job" not in it for it in [log, *map(Path.read_text, files.iterdir())])


class Outline(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.code, self.plain, self.is_code = set(), "", "", False
        self.feed(page)

    def handle_starttag(self, tag, _):
        self.tags.add(tag)
        self.is_code = tag == "code"

    def handle_endtag(self, _):
        self.is_code = False

    def handle_data(self, data):
        if self.is_code:
            self.code += data
        else:
            self.plain += data


comment = (files / "comment.md").read_text()
assert comment == (TEMP / "summary").read_text()
page = Outline(
    cmarkgfm.github_flavored_markdown_to_html(comment, cmarkgfm.Options.CMARK_OPT_UNSAFE)
)
assert page.tags == {"h2", "ul", "li", "strong", "code", "p"}, page.tags
assert "[b](c) <img src=x> @team" in page.code and "@team" not in page.plain, comment

sarif = json.loads((files / "vet.sarif").read_text())
jsonschema.validate(sarif, json.loads(Path(os.environ["NODE_PATH"], SCHEMA).read_text()))
(result,) = sarif["runs"][0]["results"]
assert r"\[b\](c)" in result["message"]["text"] and "{{0}}" in result["message"]["text"]
line = result["locations"][0]["physicalLocation"]["region"]["startLine"]
ledger = files / "ledger.jsonl"
assert json.loads(ledger.read_text().splitlines()[line - 1])["path"].endswith(MARKUP)

facts = json.loads(base64.b64decode(json.loads((files / "receipt.json").read_text())["payload"]))[
    "predicate"
]
assert (facts["revision"]["commit"], facts["vet"]["base"]["revision"]["commit"]) == (HEAD, BASE)
assert (
    facts["revision"]["repository"].startswith("file://") and facts["vet"]["verdict"] == "findings"
)
subprocess.run(["hotcell", "receipt", "--public-key", "-o", TEMP / "host.pem"], check=True)
cosign = ["cosign", "verify-blob-attestation", "--key", TEMP / "host.pem", "--insecure-ignore-tlog"]
cosign += ["--signature", files / "receipt.json", "--type", "urn:hotcell:task:v1", ledger]
subprocess.run(cosign, check=True)
ledger.write_text(ledger.read_text().replace("lookup", "lookUp"))
assert subprocess.run(cosign, capture_output=True).returncode == 1
