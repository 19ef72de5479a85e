"""The playground, in headless Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
FLAGS += ["--disable-component-update", "--disable-sync"]


# Playwright keeps an event loop running in this thread, so it must end before any async test.
@pytest.fixture(scope="package")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=30_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=FLAGS)
        yield browser
        browser.close()


@pytest.fixture
def visit(serve, browser):
    """Opens the playground of an agent, an app or an address.

    No script may fail, and nothing may be fetched from elsewhere.
    """
    context = browser.new_context(viewport={"width": 1300, "height": 800})
    faults, bases = [], []
    context.on("weberror", lambda fault: faults.append(fault.error))
    context.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
    context.on(
        "request", lambda sent: sent.url.startswith(("data:", bases[0])) or faults.append(sent.url)
    )

    def open(served, *path, **options):
        page = context.new_page()
        if not isinstance(served, str):
            page.client = serve(served, *path, **options)
            served = str(page.client.base_url).rstrip("/")
        bases.append(served)
        page.goto(f"{served}/playground")
        return page

    yield open
    context.close()
    assert not faults
