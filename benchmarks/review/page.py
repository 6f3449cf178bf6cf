"""Time the Review view in Chromium with a long queue, against a running `memcap serve` that has no token.

    python -m benchmarks.review.page URL FOLDER

Keys are timed to the next painted frame: first while the folder is being captioned, and then after a reload.
"""

import re
import shutil
import statistics
import sys
import time

from playwright.sync_api import Page, expect, sync_playwright

KEYS = 150
WATCH = """() => {
  window.delays = [];
  addEventListener("keydown", ({ timeStamp }) =>
    requestAnimationFrame(() => setTimeout(() => delays.push(performance.now() - timeStamp))), true);
}"""


def review(tab: Page, when: str) -> None:
    tab.evaluate(WATCH)
    for number in range(KEYS):
        tab.keyboard.press("as"[number % 2])
        tab.wait_for_timeout(100)
    delays = tab.evaluate("delays")
    slow = statistics.quantiles(delays, n=20)[-1]
    print(f"A key, {when}: median {statistics.median(delays):.0f} ms, 95% within {slow:.0f}, longest {max(delays):.0f}")


def main(url: str, folder: str) -> None:
    expect.set_options(timeout=3_600_000)
    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        tab.goto(url)
        started = time.perf_counter()
        tab.set_input_files("#folder", folder)
        tab.get_by_role("button", name="Start now").click()
        expect(tab.locator("#gridPager")).to_contain_text(re.compile(r"of ([2-9]\d\d|\d,\d+)"))  # enough for the keys
        review(tab, "while captioning")
        expect(tab.locator("#tally")).not_to_contain_text("being captioned")
        print(f"Captioning: {time.perf_counter() - started:.0f} s, to {tab.locator('#tally').inner_text()}")
        started = time.perf_counter()
        tab.reload()
        expect(tab.locator(".tile").first).to_be_visible()
        print(f"A reload: {time.perf_counter() - started:.1f} s, to {tab.locator('#tally').inner_text()}")
        review(tab, "after a reload")


if __name__ == "__main__":
    main(*sys.argv[1:])
