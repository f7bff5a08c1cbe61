"""Looks at two reports in Chromium. The arguments are their directory and their guests' profile.

With SCREENSHOTS set to a directory, it also saves what it sees there.
"""

import os
import shutil
import sys

from playwright.sync_api import expect, sync_playwright

PAGES, PROFILE = sys.argv[1:]
FLAGS = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]


def open_page(browser, name, width):
    page = browser.new_page(viewport={"width": width, "height": 900})
    page.goto(f"file://{PAGES}{name}.html")
    if directory := os.environ.get("SCREENSHOTS"):
        for section in (
            ["verdict", "writes", "diff", "output"] if name == "crowded" else ["processes"]
        ):
            page.locator(f"#{section}").evaluate("it => it.scrollIntoView()")
            page.screenshot(path=f"{directory}/{PROFILE}-{width}-{section}.png")
    return page


def check_harmless(page):
    verdict = page.locator("#verdict")
    expect(verdict.locator("h2")).to_contain_text("Nothing stands out")
    assert verdict.locator("p").count() == (PROFILE == "container")
    bars = page.locator("#processes tr").filter(has_text="/bin/sleep").locator("rect")
    short, long = (float(bars.nth(index).get_attribute("width")[:-1]) for index in [-2, -1])
    # A container does not tell when a program ends.
    assert short == long == 0.5 if PROFILE == "container" else short < long, (short, long)


def check_crowded(page):
    expect(page.locator("#verdict li")).to_contain_text(["~/.bashrc"])
    expect(page.locator("#writes")).to_contain_text("/home/user/.bashrc")
    expect(page.locator("#diff tbody tr")).to_have_text(
        [
            "a-large-filenew file+250000 −0",
            "binarymodifiedbinary, 1 B to 3 B",
            "doomeddeleted+0 −1",
            "résumé 日本.txtnew file+1 −0",
            "smallmodified+1 −0",
        ]
    )
    expect(page.locator("#diff .added").last).to_have_text("+x=a://b:;touch${IFS}ran;y=@\n")
    expect(page.locator("#diff .removed")).to_have_text("-gone\n")
    assert "[masked]" not in page.content()
    first, last, start, end = page.locator("#output pre").all_text_contents()
    assert first.startswith("line 1 ") and last.endswith(
        "line 4000 of a long output of tests\nFAILED\n"
    )
    assert start.startswith("startxxx") and end.endswith("xxxend")
    expect(page.locator("#output span")).to_have_css("color", "rgb(207, 34, 46)")


def check_width(page):
    """Nothing may be cut off, or need scrolling sideways."""
    too_wide = """() => [...document.querySelectorAll('body *')]
        .filter(it => it.getBoundingClientRect().right > innerWidth).map(it => it.outerHTML.slice(0, 80))"""
    assert page.evaluate(too_wide) == []


with sync_playwright() as playwright:
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
    for width in [1200, 360]:
        for name, check in [("harmless", check_harmless), ("crowded", check_crowded)]:
            page = open_page(browser, name, width)
            check(page)
            check_width(page)
