"""The views of sandboxes, services, templates and usage, and the actions, by keyboard."""

import json
import re
from urllib.request import Request, urlopen

from playwright.sync_api import BrowserContext, Page, expect
from support import (
    MARKUP,
    OPERATOR,
    PATIENCE_MS,
    URL,
    call,
    faults,
    look,
    new_key,
    press,
    rows,
    run,
    sign_in,
    submit,
    tab_to,
    visit,
)

CONTAINER = {"profile": "container", "trust": "internal"}


def section(page: Page, title: str):
    return page.locator(f"section[aria-label='{title}']")


def execute(key: str, sandbox: str, script: str) -> None:
    route = f"sandboxes/{sandbox}/commands"
    command = call(key, "POST", route, {"argv": ["bash", "-c", script]})["command"]
    call(key, "GET", f"{route}/{command}?wait_ms={PATIENCE_MS}")


def a_sandbox_is_found_read_and_steered(page: Page, key: str) -> None:
    def create(labels):
        return call(key, "POST", "sandboxes", {"sandbox": CONTAINER, "labels": labels})["sandbox"]

    sandbox, _ = create({"ticket": MARKUP}), create({})
    execute(key, sandbox, f"echo '{MARKUP}' | tee notes.txt")
    execute(key, sandbox, "getent hosts collector.example || echo refused >&2")
    press(page, "link", "Sandboxes")
    expect(rows(page, "sandbox-list")).to_have_count(2)
    look(page, "sandboxes")
    page.keyboard.press("/")
    page.keyboard.type("tee NOTES.txt")
    expect(rows(page, "sandbox-list")).to_have_text([re.compile(re.escape(MARKUP))])
    tab_to(page, rows(page, "sandbox-list").get_by_role("link"))
    page.keyboard.press("Enter")

    expect(section(page, "Output").locator(".tail")).to_have_text("refused")
    expect(section(page, "Denials")).to_contain_text("collector.example")
    tab_to(page, section(page, "Commands").get_by_role("link").last)
    page.keyboard.press("Enter")
    expect(section(page, "Output").locator(".tail")).to_have_text(MARKUP)
    press(page, "button", "Take a diff")
    expect(section(page, "Diffs").locator(".good").last).to_have_text(f"+{MARKUP}")
    assert page.locator("main img").count() == 0
    look(page, "sandbox")

    status = page.locator("#facts .state")
    for action, state in [("Pause", "paused"), ("Resume", "running")]:
        press(page, "button", action)
        expect(status).to_have_text(state)
    press(page, "button", "Stop")
    page.keyboard.press("Escape")
    press(page, "button", "Stop")
    assert call(key, "GET", f"sandboxes/{sandbox}")["state"] == "running"
    look(page, "question")
    tab_to(page, page.locator("#agree"))
    page.keyboard.press("Enter")
    expect(status).to_have_text("stopped")
    press(page, "link", "Report")
    expect(page.frame_locator("iframe").locator("#diff")).to_contain_text("notes.txt")
    press(page, "link", "← All sandboxes")
    expect(page.get_by_role("searchbox")).to_have_value("tee NOTES.txt")


def a_task_is_cancelled_only_with_enough_trust(page: Page, key: str) -> None:
    task = submit(key, "cat")
    stranger = call(OPERATOR, "POST", "keys", {"tenant": "acme", "scope": "run"})["key"]
    page.goto(f"{URL}/dashboard/#/tasks/{task}")
    for signer, part, words in [(stranger, "#refused", "trust"), (key, "#facts", "cancelled")]:
        press(page, "button", "Sign out")
        sign_in(page, signer)
        press(page, "button", "Cancel the task")
        page.locator("#agree").click()
        expect(page.locator(part)).to_contain_text(words)


def a_service_shows_its_instances_and_output(page: Page, key: str) -> None:
    request = {"sandbox": CONTAINER, "command": ["python3", "-m", "http.server"], "port": 8000}
    host = call(key, "PUT", "services/files", request | {"public": True})["host"]
    press(page, "link", "Services")
    expect(rows(page, "service-list")).to_have_text([re.compile("files.*1 running.*public")])
    look(page, "services")
    press(page, "link", "files")
    urlopen(Request(f"{URL}/?&lt;", headers={"Host": host})).close()
    expect(section(page, "Output")).to_contain_text("GET /?&lt; HTTP/1.1")
    expect(section(page, "Instances")).to_contain_text("running")
    expect(section(page, "Revisions")).to_contain_text("python3 -m http.server")
    look(page, "service")


def builds_and_usage_are_listed(page: Page, key: str) -> None:
    def build(script):
        steps = [{"run": ["sh", "-c", script], "user": "user"}]
        body = json.dumps(CONTAINER | {"steps": steps, "source": "Dockerfile"}).encode()
        with urlopen(
            Request(f"{URL}/v1/templates", body, {"Authorization": f"Bearer {key}"})
        ) as it:
            return json.loads(it.readlines()[-1])

    call(key, "PUT", "templates/tools", {"template": build("true")["result"]["digest"]})
    build("echo no compiler; exit 2")
    press(page, "link", "Templates")
    expect(page.locator("#template-list")).to_contain_text("tools · Dockerfile")
    expect(rows(page, "build-list")).to_contain_text(["failed", "tools, from Dockerfile"])
    tab_to(page, page.locator("#build-list summary"))
    page.keyboard.press("Enter")
    expect(page.locator("#build-list pre")).to_be_visible()
    expect(page.locator("#build-list pre")).to_contain_text("no compiler")
    look(page, "templates")

    press(page, "link", "Usage")
    page.get_by_role("searchbox").fill("hotcell.service")
    expect(page.locator("#usage-rows")).to_contain_text("hotcell.service=files")
    look(page, "usage")
    press(page, "link", "Verdicts")
    expect(page.locator("#verdict-list")).to_contain_text("No change has been judged yet")


def main(browser: BrowserContext) -> None:
    call(OPERATOR, "PUT", "tenants/acme", {"floor": "container"})
    key, page = new_key("acme", "admin")["key"], visit(browser)
    sign_in(page, key)
    a_sandbox_is_found_read_and_steered(page, key)
    a_task_is_cancelled_only_with_enough_trust(page, key)
    a_service_shows_its_instances_and_output(page, key)
    builds_and_usage_are_listed(page, key)
    assert faults == [], faults


run(main)
