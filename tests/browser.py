"""Headless Chromium, for the page and the report."""

import shutil
from contextlib import contextmanager

import pytest

MARKUP = '</script><img src=x onerror="document.title=1"><b id=injected>'
TOKEN, CAPTION_TOKEN = "open-sesame", "captions-only"
_QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"


@contextmanager
def chromium():
    """Hold it for one module at most: while Playwright runs, this thread cannot start an event loop."""
    from playwright.sync_api import expect, sync_playwright

    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("there is no Chromium on PATH")
    expect.set_options(timeout=30_000)  # for a busy machine
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=[*_QUIET.split(), "--disable-sync"])
        yield browser
        browser.close()


@contextmanager
def watched_tab(browser, home):
    """Fails if a script throws, breaks the content policy, asks for anything outside `home`, or injects markup.

    That holds for every other tab that is opened in its `context` too.
    """
    context, faults = browser.new_context(has_touch=True), []
    context.on("weberror", lambda failure: faults.append(failure.error.stack))
    context.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
    context.on("request", lambda sent: sent.url.startswith((home, "blob:", "data:")) or faults.append(sent.url))
    # Chromium is slow to begin intercepting, so a request made just after a test's first route could miss that route.
    context.route("**/never-requested", lambda route: route.abort())
    yield context.new_page()
    assert not faults and not any(tab.locator("#injected, img[src=x]").count() for tab in context.pages), faults
    context.close()


def give_token(tab, token=TOKEN):
    tab.get_by_label("token").fill(token)
    tab.keyboard.press("Enter")


def notice(tab, text):
    return tab.locator("#notices .notice", has_text=text)


def upload(name, data):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": data}


def carrying(tab, image):
    """What a drop or a paste of this file carries."""
    return tab.evaluate_handle(
        "bytes => { const d = new DataTransfer(); d.items.add(new File([new Uint8Array(bytes)], 'a.png')); return d }",
        list(image.read_bytes()),
    )
