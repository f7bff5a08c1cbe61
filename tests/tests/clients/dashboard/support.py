"""Opens the dashboard of the daemon at HOTCELL_URL. HOTCELL_KEY is its operator's.

With SCREENSHOTS set to a directory, the tests also save what they see there.
"""

import json
import os
import re
import shutil
from urllib.request import Request, urlopen

from playwright.sync_api import BrowserContext, Page, expect, sync_playwright

URL, OPERATOR = os.environ["HOTCELL_URL"], os.environ["HOTCELL_KEY"]
FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
MARKUP = "<img src=x onerror=alert(1)>"
# It only turns a hang into a failure.
PATIENCE_MS = 120_000

requests: list[str] = []
faults: list[str] = []


def call(key: str, method: str, route: str, body: object = None):
    data = None if body is None else json.dumps(body).encode()
    request = Request(f"{URL}/v1/{route}", data, {"Authorization": f"Bearer {key}"}, method=method)
    with urlopen(request) as answer:
        return json.loads(answer.read() or "null")


def new_key(tenant: str, scope: str):
    return call(OPERATOR, "POST", "keys", {"tenant": tenant, "scope": scope, "trust": "internal"})


def submit(key: str, script: str) -> str:
    request = {
        "command": {"argv": ["sh", "-c", script], "stdin": True},
        "sandbox": {"profile": "container", "trust": "internal"},
    }
    return call(key, "POST", "tasks", request)["task"]


def finish(key: str, script: str) -> str:
    return call(key, "GET", f"tasks/{submit(key, script)}?wait_ms={PATIENCE_MS}")["task"]


def note_complaint(message) -> None:
    """A violation of a policy is an error in the console. So is a refusal, which is expected."""
    if message.type == "error" and not message.text.startswith("Failed to load resource"):
        faults.append(message.text)


def visit(browser: BrowserContext, address: str = URL) -> Page:
    page = browser.new_page()
    page.set_default_timeout(PATIENCE_MS)
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", note_complaint)
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.goto(address)
    return page


def sign_in(page: Page, key: str) -> None:
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def rows(page: Page, part: str):
    return page.locator(f"#{part} tbody tr")


def look(page: Page, name: str) -> None:
    """Checks that the page has no half-drawn values, and fits a phone."""
    for width in (360, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name
        if directory := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=f"{directory}/{name}-{width}.png", full_page=True)
    shown = page.locator("main:not([hidden])").inner_text()
    assert not re.search(r"NaN|undefined|(?<!/dev/)null|\[object", shown), shown


def tab_to(page: Page, target) -> None:
    """Reaches `target` with the keyboard alone."""
    expect(target).to_be_visible()
    for _ in range(100):
        if target.evaluate("it => it === document.activeElement"):
            return
        page.keyboard.press("Tab")
    raise AssertionError(f"no Tab reaches {target}")


def press(page: Page, role: str, name: str) -> None:
    tab_to(page, page.get_by_role(role, name=name, exact=True))
    page.keyboard.press("Enter")


def run(main) -> None:
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        chromium = shutil.which("chromium")
        assert chromium, "chromium is not on the PATH"
        main(playwright.chromium.launch(executable_path=chromium, args=FLAGS).new_context())
