"""Signing in, and the views of tasks."""

import re

from playwright.sync_api import BrowserContext, Page, expect
from support import (
    MARKUP,
    OPERATOR,
    PATIENCE_MS,
    URL,
    call,
    faults,
    finish,
    look,
    new_key,
    press,
    requests,
    rows,
    run,
    sign_in,
    submit,
    tab_to,
    visit,
)


def wrong_keys_show_nothing(page: Page) -> None:
    for key in ["e2b_0123", "schlüssel€"]:
        sign_in(page, key)
        expect(page.locator("#refusal")).to_contain_text("This key is wrong")
    expect(page.locator("#overview")).to_be_hidden()
    assert page.evaluate("sessionStorage.length") == 0


def growing_output_stays_put(page: Page, runner: str, task: str) -> None:
    pane = page.locator(".tail")
    tab_to(page, pane)
    page.keyboard.press("Home")
    page.wait_for_function("() => document.querySelector('.tail').scrollTop === 0")
    pane.evaluate(
        """it => { const text = it.querySelector("span").firstChild;
        getSelection().setBaseAndExtent(text, 2, text, 5); }"""
    )
    call(runner, "POST", f"tasks/{task}/stdin", "more " * 9000 + "the end")
    expect(pane).to_contain_text("the end")
    assert pane.evaluate("it => [it.scrollTop, String(getSelection())]") == [0, "2\n3"]

    page.route("**/v1/**", lambda route: route.abort())
    expect(page.locator("#detail-body")).to_have_css("opacity", "0.55")
    page.unroute("**/v1/**")
    expect(page.locator("#detail-body")).to_have_css("opacity", "1")


def live_tasks_become_past_ones(page: Page, runner: str) -> None:
    expect(page.locator("#past")).to_contain_text("No task has finished yet")
    expect(page.locator("#latency")).to_contain_text("No task has run")
    expect(rows(page, "pools")).to_contain_text(["base"])
    first = submit(runner, r"seq 9000; printf '<b>so far</b>\033[2J'; cat")
    second = submit(runner, "cat; exit 3")
    expect(rows(page, "live")).to_contain_text(["running", "queued"])
    expect(page.locator("#tiles dd").nth(2)).to_contain_text("1 of")
    expect(page.locator("#tiles .awaited")).to_have_text(re.compile("vCPUs.*wait for this quota"))
    look(page, "overview")

    link = rows(page, "live").first.get_by_role("link")
    link.press("Enter")
    expect(page.locator(".tail")).to_contain_text("9000\n<b>so far</b>\\x1b[2J")
    expect(page.get_by_role("button", name="Cancel the task")).to_be_hidden()
    growing_output_stays_put(page, runner, first)
    look(page, "running-task")
    call(runner, "POST", f"tasks/{first}/stdin?end=true")
    verdict = page.frame_locator("iframe").locator("#verdict")
    expect(verdict).to_contain_text("exited 0")
    tab_to(page, page.get_by_role("link", name="Save the report"))
    # The frame is in another process, and takes the focus a moment after the key.
    page.keyboard.press("Tab")
    expect(page.locator("iframe")).to_be_focused()
    page.keyboard.press("End")
    expect(verdict).not_to_be_in_viewport()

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
    expect(page.locator("#facts")).to_contain_text(spelled)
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


def a_deleted_task_is_marked(page: Page, runner: str) -> None:
    task = finish(runner, "true")
    page.locator(f"#past [data-key={task}] a").click()
    expect(page.locator("iframe")).to_be_visible()
    call(new_key("acme", "admin")["key"], "DELETE", f"tasks/{task}")
    expect(page.locator("#deleted")).to_contain_text("This task has been deleted")
    page.go_back()


def pages_and_searches_are_kept(page: Page, runner: str) -> None:
    call(OPERATOR, "PUT", "tenants/acme", {"overrides": {}})
    long = submit(runner, "cat; kill -KILL $$")
    for number in range(40):
        finish(runner, f"echo filler {number}")
    call(runner, "POST", f"tasks/{long}/stdin?end=true")
    call(runner, "GET", f"tasks/{long}?wait_ms={PATIENCE_MS}")
    expect(rows(page, "past").first).to_contain_text("killed by signal 9")
    for number in (2, 3):
        press(page, "link", "Older")
        expect(page.locator("#past")).to_contain_text(f"Page {number}")
    expect(rows(page, "past")).to_have_count(4)
    page.go_back()
    page.reload()
    expect(rows(page, "past").first).to_contain_text("filler 20")

    search = page.get_by_role("searchbox")
    for words, found in [
        ("killed", "kill -KILL"),
        ("exited 3", "cat; exit 3"),
        (r"sh -c 'seq 9000; printf '\''<b>so far</b>\033[2J'\''; cat'", "seq 9000"),
    ]:
        search.fill(words)
        expect(rows(page, "past")).to_have_text([re.compile(re.escape(found))])
    expect(rows(page, "past").get_by_role("link")).to_have_text(words)
    other = visit(page.context, page.url)
    expect(rows(other, "past")).to_have_text([re.compile("seq 9000")])
    expect(other.get_by_role("searchbox")).to_have_value(words)
    other.close()

    search.fill("")
    search.blur()
    page.keyboard.press("/")
    page.keyboard.type("9000 SEQ printf")
    page.get_by_label("Outcome").select_option("All others")
    expect(page.locator("#past")).to_contain_text("No past task matches")
    search.fill("")
    expect(rows(page, "past")).to_have_text([re.compile("killed"), re.compile("exited 3")])


def charts_show_the_timings(page: Page) -> None:
    page.get_by_label("Period").select_option("Last 24 hours")
    expect(page.locator("#latency")).to_contain_text("From 44 tasks")
    expect(page.locator(".plot .p95 circle").first).to_be_visible()
    expect(page.locator(".phases .range")).to_have_count(8)
    expect(page.locator("#overview")).not_to_contain_text(re.compile("mulated|NaN|undefined"))
    look(page, "past-tasks")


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
    page.get_by_label("Outcome").select_option("Any outcome")
    expect(page.locator("#past")).to_contain_text("No task has finished yet")
    expect(page.locator("#latency")).to_contain_text("No task has run")
    page.goto(f"{URL}/dashboard/#/tasks/{task}")
    expect(page.locator("#facts")).to_contain_text("There is no such task")
    expect(page.locator("#caller")).to_contain_text("other")
    assert "acme" not in page.content()

    page.goto(f"{URL}/dashboard/#/")
    page.get_by_role("button", name="Sign out").click()
    sign_in(page, OPERATOR)
    expect(page.locator("#tenants")).to_contain_text("acme")
    expect(page.locator("#past")).to_contain_text("No task has finished yet")


def main(browser: BrowserContext) -> None:
    call(OPERATOR, "PUT", "tenants/acme", {"floor": "container", "overrides": {"vcpus": 1}})
    runner, reader = new_key("acme", "run")["key"], new_key("acme", "read")
    page = visit(browser)
    wrong_keys_show_nothing(page)
    sign_in(page, reader["key"])
    expect(page.locator("#caller")).to_contain_text("acme · read")
    live_tasks_become_past_ones(page, runner)
    task = hostile_text_stays_text(page, runner)
    a_deleted_task_is_marked(page, runner)
    pages_and_searches_are_kept(page, runner)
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


run(main)
