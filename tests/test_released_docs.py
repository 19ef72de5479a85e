"""The code in the released README and docs still runs, after the steps that the changelog gives.

These tests read the release from Git, which a shallow clone lacks, so they are marked slow.
Blocks fenced as `py` need a key or a server: here they are compiled, and test_api.py checks the
names and options that they use.
"""

from pathlib import Path

import pytest

from support.docs import ASYNCIO_ONLY, RELEASE, ROOT, blocks, released_pages, run_page

pytestmark = pytest.mark.slow

# Each is a page, some of its code, what that becomes, and the changelog's words for the step.
UPGRADES = []


def upgraded(page):
    text = released_pages()[page]
    changelog = " ".join((ROOT / "CHANGELOG.md").read_text(encoding="utf-8").split())
    for _, old, new, step in (one for one in UPGRADES if one[0] == page):
        assert step in changelog
        assert text.count(old) == 1
        text = text.replace(old, new)
    return text


def cases():
    try:
        pages = released_pages()
    except (AssertionError, OSError):
        return [("README.md", "asyncio")]  # This fails with the reason, if it is selected.
    return [
        (page, loop)
        for page, text in pages.items()
        for loop in ("asyncio", "trio")
        if "```py" in text and (loop == "asyncio" or Path(page).name not in ASYNCIO_ONLY)
    ]


@pytest.mark.anyio
@pytest.mark.parametrize(("page", "anyio_backend"), cases())
async def test_the_code_runs(page, anyio_backend, tmp_path, monkeypatch):
    text, name = upgraded(page), f"{RELEASE}:{page}"
    assert [*blocks(text, name, "python"), *blocks(text, name, "py")]
    monkeypatch.chdir(tmp_path)
    await run_page(text, name, monkeypatch)
