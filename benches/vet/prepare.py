"""Turns the corpus into git repositories, a registry's files and a list of cases.

Usage: prepare.py TARGET

`corpus/projects.toml` gives the format. This copies a few real packages from the registries that
pip and npm are set to use here. It runs no code of a case.
"""

import hashlib
import io
import json
import os
import re
import subprocess
import sys
import tarfile
import tomllib
import zipfile
from pathlib import Path
from typing import Any

CORPUS = Path(__file__).parent / "corpus"
ORIGIN = "https://web.test"
PYTEST = ["pytest==8.3.4", "iniconfig==2.0.0", "packaging==24.2", "pluggy==1.5.0"]
GIT = ["git", "-c", "user.name=Corpus", "-c", "user.email=corpus@example.invalid"]

Table = dict[str, Any]


def write(path: Path, content: str | bytes) -> None:
    data = content.encode() if isinstance(content, str) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    path.chmod(0o755 if data.startswith(b"#!") else 0o644)


def git(repository: Path, *arguments: str) -> None:
    environment = os.environ | {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    subprocess.run([*GIT, *arguments], cwd=repository, env=environment, check=True)


def commit(repository: Path, branch: str, change: Table) -> None:
    git(repository, "checkout", "--quiet", "-b", branch, *([] if branch == "main" else ["main"]))
    for name, content in change.get("files", {}).items():
        write(repository / name, content)
    for name, content in change.get("append", {}).items():
        path = repository / name
        write(path, (path.read_text() if path.exists() else "") + content)
    for name in change.get("remove", []):
        (repository / name).unlink()
    git(repository, "add", "--all", "--force")
    git(repository, "commit", "--quiet", "--message", branch)


def tarball(top: str, files: dict[str, str]) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(f"{top}/{name}")
            entry.size, entry.mtime = len(content.encode()), 1_700_000_000
            entry.mode = 0o755 if content.startswith("#!") else 0o644
            archive.addfile(entry, io.BytesIO(content.encode()))
    return packed.getvalue()


def wheel(name: str, files: dict[str, str]) -> bytes:
    about = f"{name}-1.0.0.dist-info"
    files = files | {
        f"{about}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0.0\n",
        f"{about}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for path, content in files.items():
            archive.writestr(path, content)
        archive.writestr(f"{about}/RECORD", "".join(f"{path},,\n" for path in files))
    return packed.getvalue()


def add_package(downloads: Path, package: Table) -> None:
    name, files = package["name"], package["files"]
    plain = re.sub(r"\W", "_", name)
    if package["kind"] == "npm":
        write(downloads / f"{plain}.tgz", tarball("package", files))
    elif package["kind"] == "wheel":
        write(downloads / f"{plain}-1.0.0-py3-none-any.whl", wheel(plain, files))
    else:
        write(downloads / f"{plain}-1.0.0.tar.gz", tarball(f"{plain}-1.0.0", files))


def download(downloads: Path, changes: list[Table]) -> None:
    # Two cases may want two versions of a package, which one call of pip would refuse.
    for spec in {spec for change in changes for spec in change.get("pypi", [])} | {*PYTEST}:
        options = ["--quiet", "--no-deps", "--only-binary", ":all:", "--dest", str(downloads)]
        subprocess.run([sys.executable, "-m", "pip", "download", *options, spec], check=True)
    specs = {spec for change in changes for spec in change.get("npm", [])}
    pack = ["npm", "pack", "--silent", "--ignore-scripts", *specs]
    subprocess.run(pack, cwd=downloads, check=True, stdout=subprocess.DEVNULL)


def publish(downloads: Path, registry: Path) -> None:
    """Lays the packages out as pip's simple index and npm's registry do."""
    for file in sorted(downloads.iterdir()):
        content = file.read_bytes()
        if file.suffix == ".tgz":
            publish_to_npm(content, registry)
            continue
        write(registry / "packages" / file.name, content)
        name = re.sub(r"[_.]", "-", file.name.split("-")[0].lower())
        index = registry / "simple" / name / "index.html"
        link = f'<a href="/packages/{file.name}">{file.name}</a>\n'
        write(index, (index.read_text() if index.exists() else "") + link)


def publish_to_npm(content: bytes, registry: Path) -> None:
    with tarfile.open(fileobj=io.BytesIO(content)) as archive:
        path = min((it for it in archive.getnames() if it.endswith("/package.json")), key=len)
        manifest = json.load(archive.extractfile(path) or io.BytesIO())
    name, version = manifest["name"], manifest["version"]
    path = f"tarballs/{name}/-/{name.split('/')[-1]}-{version}.tgz"
    write(registry / path, content)
    manifest["dist"] = {"tarball": f"{ORIGIN}/{path}", "shasum": hashlib.sha1(content).hexdigest()}
    index = registry / "npm" / name.replace("/", "%2f")
    versions = json.loads(index.read_text())["versions"] if index.exists() else {}
    versions[version] = manifest
    write(index, json.dumps({"name": name, "dist-tags": {"latest": version}, "versions": versions}))


def main(target: Path) -> None:
    projects = tomllib.loads((CORPUS / "projects.toml").read_text())
    cases = [
        case | {"part": part}
        for part in ["hostile", "ordinary", "blind"]
        for case in tomllib.loads((CORPUS / f"{part}.toml").read_text())["case"]
    ]
    downloads, registry = target / "downloads", target / "registry"
    downloads.mkdir(parents=True)
    for name, project in projects.items():
        git(target, "init", "--quiet", "--template=", name)
        commit(target / name, "main", project)
    listed = []
    for case in cases:
        branch = f"{case['part']}/{case['name']}"
        commit(target / case["project"], branch, case)
        for package in case.get("package", []):
            add_package(downloads, package)
        for name, content in case.get("served", {}).items():
            write(registry / "files" / name, content)
        steps = {key: projects[case["project"]][key] for key in ["install", "command"]}
        listed.append(steps | {key: case[key] for key in ["part", "label", "project"]})
        listed[-1]["branch"] = branch
    download(downloads, [*projects.values(), *cases])
    publish(downloads, registry)
    write(target / "cases.json", json.dumps(listed))


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
