"""The manual's code runs, and its links lead somewhere.

Blocks fenced as `python` run in order, in one namespace for each page. Those fenced as `py` need a
key or a server, and are only compiled.
"""

import re

import pytest

from support.docs import ASYNCIO_ONLY, FENCE, ROOT, blocks, run_page

PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("examples/*.md")),
]


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


def read(page):
    return page.read_text(encoding="utf-8")


@pytest.mark.anyio
@pytest.mark.parametrize(
    ("page", "anyio_backend"),
    [
        pytest.param(page, loop, id=f"{page.name}-{loop}")
        for page in PAGES
        for loop in ("asyncio", "trio")
        if "```python" in read(page) and (loop == "asyncio" or page.name not in ASYNCIO_ONLY)
    ],
)
async def test_the_code_runs(page, anyio_backend, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    await run_page(read(page), str(page), monkeypatch)


@each([page for page in PAGES if "```py\n" in read(page)])
def test_the_other_code_compiles_and_imports_real_names(page):
    assert list(blocks(read(page), str(page), "py"))
    for line in re.findall(r"^from enfold\S* import [\w, ]+$", read(page), re.MULTILINE):
        exec(line, {})


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each(PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", read(page)))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\(docs/([\w-]+\.md)", read(ROOT / "README.md")))
    assert listed == {page.name for page in ROOT.glob("docs/*.md")}
