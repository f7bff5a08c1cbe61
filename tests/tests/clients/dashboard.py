"""Uses the dashboard of the daemon at HOTCELL_URL. HOTCELL_KEY is its operator's."""

import json
import os
import re
import shutil
from urllib.request import Request, urlopen

from playwright.sync_api import Browser, Page, expect, sync_playwright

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


def visit(browser: Browser) -> Page:
    page = browser.new_page()
    page.set_default_timeout(PATIENCE_MS)
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", note_complaint)
    page.on("pageerror", lambda error: faults.append(str(error)))
    page.on("dialog", lambda dialog: faults.append(dialog.message))
    page.goto(URL)
    return page


def sign_in(page: Page, key: str) -> None:
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def rows(page: Page, part: str):
    return page.locator(f"#{part} tbody tr")


def wrong_keys_show_nothing(page: Page) -> None:
    for key in ["e2b_0123", "schlüssel€"]:
        sign_in(page, key)
        expect(page.locator("#refusal")).to_contain_text("This key is wrong")
    expect(page.locator("#overview")).to_be_hidden()
    assert page.evaluate("sessionStorage.length") == 0


def live_tasks_become_past_ones(page: Page, runner: str) -> None:
    expect(page.locator("#past")).to_contain_text("No task has finished yet")
    expect(page.locator("#latency")).to_contain_text("No task has run")
    expect(rows(page, "pools")).to_contain_text(["base"])
    first = submit(runner, r"seq 9000; printf '<b>so far</b>\033[2J'; cat")
    second = submit(runner, "cat; exit 3")
    expect(rows(page, "live")).to_contain_text(["running", "queued"])
    expect(page.locator("#tiles dd").nth(2)).to_contain_text("1 of")

    link = rows(page, "live").first.get_by_role("link")
    link.press("Enter")
    expect(page.locator(".tail")).to_contain_text("9000\n<b>so far</b>\\x1b[2J")
    call(runner, "POST", f"tasks/{first}/stdin?end=true")
    expect(page.frame_locator("iframe").locator("#verdict")).to_contain_text("exited 0")

    page.go_back()
    expect(rows(page, "live")).to_contain_text(["running"])
    expect(rows(page, "past")).to_contain_text([first])
    rows(page, "past").get_by_role("link").focus()
    call(runner, "POST", f"tasks/{second}/stdin?end=true")
    expect(page.locator("#live")).to_contain_text("No task is running")
    expect(rows(page, "past")).to_contain_text(["exited 3", "exited 0"])
    expect(rows(page, "past").last.get_by_role("link")).to_be_focused()


def hostile_text_stays_text(page: Page, runner: str) -> str:
    task = finish(runner, f'echo "{MARKUP}\u202eevil\x1b" | tee "{MARKUP}"')
    spelled = f"{MARKUP}\\u{{202e}}evil\\x1b"
    link = page.locator(f"#past [data-key={task}] a")
    expect(link).to_contain_text(spelled)
    link.click()
    expect(page.locator("#task-facts")).to_contain_text(spelled)
    report = page.frame_locator("iframe")
    for section in ["#diff", "#output"]:
        expect(report.locator(section)).to_contain_text(spelled)
    expect(report.locator("#verdict")).to_have_css("border-left-width", "4px")
    assert report.locator("img").count() == page.locator("main img").count() == 0
    assert page.evaluate("document.querySelector('iframe').contentDocument") is None
    with page.expect_download() as saved:
        page.get_by_role("link", name="Save the report").click()
    assert "holds for this ledger" in saved.value.path().read_text()
    page.get_by_role("link", name="All tasks").click()
    return task


def search_reaches_past_the_page(page: Page, runner: str) -> None:
    for number in range(20):
        finish(runner, f"echo filler {number}")
    expect(rows(page, "past").first).to_contain_text("filler 19")
    expect(page.locator("#past")).not_to_contain_text("seq 9000")
    page.get_by_role("button", name="Older").click()
    expect(rows(page, "past")).to_have_count(3)

    page.keyboard.press("/")
    page.keyboard.type("9000 SEQ printf")
    expect(rows(page, "past")).to_have_text([re.compile("seq 9000")])
    page.get_by_label("Outcome").select_option("All others")
    expect(page.locator("#past")).to_contain_text("No past task matches")
    page.get_by_role("searchbox").fill("")
    expect(rows(page, "past")).to_have_text([re.compile("exited 3")])


def charts_show_the_timings(page: Page) -> None:
    page.get_by_label("Period").select_option("Last 24 hours")
    expect(page.locator("#latency")).to_contain_text("From 23 tasks")
    expect(page.locator(".plot .p95 circle").first).to_be_visible()
    expect(page.locator(".phases .range")).to_have_count(8)
    expect(page.locator("#overview")).not_to_contain_text(re.compile("mulated|NaN|undefined"))
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def an_outage_and_emulation_are_told(page: Page) -> None:
    page.route("**/v1/**", lambda route: route.abort())
    expect(page.locator("#trouble")).to_contain_text("cannot be reached")

    def emulate(route) -> None:
        route.fulfill(json=route.fetch().json() | {"emulated": True})

    page.unroute("**/v1/**")
    page.route(re.compile("/v1/(status|latency)"), emulate)
    expect(page.locator("#trouble")).to_be_hidden()
    expect(page.locator("#notices")).to_contain_text("This host is emulated")
    expect(page.locator("#latency")).to_contain_text("Emulated figures")
    page.unroute_all(behavior="wait")


def other_tenants_see_nothing(page: Page, task: str) -> None:
    sign_in(page, new_key("other", "admin")["key"])
    expect(page.locator("#past")).to_contain_text("No task has finished yet")
    expect(page.locator("#latency")).to_contain_text("No task has run")
    page.goto(f"{URL}/dashboard/#/tasks/{task}")
    expect(page.locator("#task-facts")).to_contain_text("There is no such task")
    expect(page.locator("#caller")).to_contain_text("other")
    assert "acme" not in page.content()

    page.goto(f"{URL}/dashboard/#/")
    page.get_by_role("button", name="Sign out").click()
    sign_in(page, OPERATOR)
    expect(page.locator("#tenants")).to_contain_text("acme")
    expect(page.locator("#past")).to_contain_text("No task has finished yet")


def main(browser: Browser) -> None:
    call(OPERATOR, "PUT", "tenants/acme", {"floor": "container", "overrides": {"sandboxes": 1}})
    runner, reader = new_key("acme", "run")["key"], new_key("acme", "read")
    page = visit(browser)
    wrong_keys_show_nothing(page)
    sign_in(page, reader["key"])
    expect(page.locator("#caller")).to_contain_text("acme · read")
    live_tasks_become_past_ones(page, runner)
    task = hostile_text_stays_text(page, runner)
    search_reaches_past_the_page(page, runner)
    charts_show_the_timings(page)
    an_outage_and_emulation_are_told(page)

    call(OPERATOR, "POST", f"keys/{reader['id']}/revoke")
    expect(page.locator("#refusal")).to_contain_text("no longer valid")
    assert "acme" not in page.content() and page.evaluate("sessionStorage.length") == 0
    other_tenants_see_nothing(page, task)

    assert faults == [], faults
    assert page.context.cookies() == [] and page.evaluate("localStorage.length") == 0
    strays = [url for url in requests if not url.removeprefix("blob:").startswith(f"{URL}/")]
    assert requests and not strays and not any("e2b_" in url for url in requests), strays
    # So the silence above means something.
    with page.expect_console_message(lambda message: "Content Security Policy" in message.text):
        page.evaluate("document.body.setAttribute('style', 'color: red')")
    assert faults


expect.set_options(timeout=PATIENCE_MS)
with sync_playwright() as playwright:
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on the PATH"
    main(playwright.chromium.launch(executable_path=chromium, args=FLAGS))
