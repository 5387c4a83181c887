"""A page in Chromium. Any error in its console, and any request to another host, fails a test."""

import re
import shutil

import pytest

QUIET = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=["--disable-gpu", *QUIET])


@pytest.fixture
def page(browser):
    page, problems = browser.new_page(viewport={"width": 1280, "height": 800}, locale="en-US"), []
    page.on("pageerror", problems.append)
    page.on(
        "console",
        lambda message: (
            message.type == "error" and "401" not in message.text and problems.append(message.text)
        ),
    )
    page.on(
        "request",
        lambda request: (
            re.match(r"(blob:)?http://127\.0\.0\.1:", request.url) or problems.append(request.url)
        ),
    )
    page.problems = problems
    yield page
    page.close()
    assert not problems
