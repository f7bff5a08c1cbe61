"""Finds the verdict on the task that is its argument. HOTCELL_KEY is its tenant's."""

import sys

from playwright.sync_api import BrowserContext, expect
from support import OPERATOR, faults, look, press, run, sign_in, visit


def main(browser: BrowserContext) -> None:
    page = visit(browser)
    sign_in(page, OPERATOR)
    press(page, "link", "Verdicts")
    row = page.locator(f"#verdict-list [data-key={sys.argv[1]}]")
    expect(row).to_contain_text("vet: findings")
    look(page, "verdicts")
    row.get_by_role("link").click()
    expect(page.frame_locator("iframe").locator("#verdict")).to_be_visible()
    expect(page.locator("#back")).to_have_text("← All verdicts")
    assert faults == [], faults


run(main)
