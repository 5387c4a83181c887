"""Reading the dashboard in a browser. Importing this skips a test file where Playwright is missing."""

import pytest

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)
INK = """(canvas, [red, green, blue, margin]) => {
  const { data } = canvas.getContext("2d").getImageData(margin, 0, canvas.width - 2 * margin, canvas.height);
  return new Uint32Array(data.buffer).filter(it => (it & 0xffffff) == (blue << 16 | green << 8 | red)).length;
}"""
GREEN, BLUE, GREEN_IN_THE_DARK = [0x1C, 0x8A, 0x5C], [0x43, 0x61, 0xC8], [0x4C, 0xCB, 0x90]


def card(page, title):
    return page.locator(".card").filter(has=page.get_by_role("heading", name=title, exact=True))


def ink(page, title, colour, margin=0):
    return card(page, title).locator("canvas").evaluate(INK, [*colour, margin])
