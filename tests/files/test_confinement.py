"""No path or link leads out of the root. "Outside" is a folder of the test's own."""

import os

import pytest

from enfold_middleware import FileSearch, Filesystem
from enfold_middleware.files._root import Root
from support.agents import call, texts
from support.files import make, use

pytestmark = pytest.mark.anyio


@pytest.fixture
def root(tmp_path):
    make(tmp_path, {"root/sub/inner": "inside", "root-next/kept": "SECRET"})
    root, outside = tmp_path / "root", tmp_path / "root-next"
    (root / "folder").symlink_to(outside)
    (root / "file").symlink_to("../root-next/kept")
    (root / "dangling").symlink_to(outside / "new")
    (root / "loop").symlink_to("loop")
    (root / "fine").symlink_to("sub/inner")
    yield root
    assert {path.name: path.read_text() for path in outside.iterdir()} == {"kept": "SECRET"}


def ways_out(root):
    return [
        *("../root-next/kept", "/../root-next/kept", "sub/../../root-next/kept"),
        *("folder/kept", "file", "dangling", "folder/new/deep", "loop", "loop/../file"),
        f"{root}/../root-next/kept",
    ]


def attempts(path):
    return [
        call("read_file", file_path=path),
        call("write_file", file_path=path, content="x"),
        call("edit_file", file_path=path, old_string="S", new_string="x"),
        call("ls", path=path),
    ]


async def test_files_outside_are_neither_read_nor_written(root):
    calls = [one for path in ways_out(root) for one in attempts(path)]
    absolute = call("read_file", file_path=f"{root}-next/kept")
    got = await use(Filesystem(root), *calls, absolute, call("ls", path="folder"))
    assert all(result.is_error for result in got)
    assert "SECRET" not in "".join(texts(got))


async def test_searches_stay_inside(root):
    calls = [call("grep_search", pattern="S", path=path) for path in ways_out(root)]
    calls += [call("glob_search", pattern="*", path="folder"), call("glob_search", pattern="../*")]
    calls += [call("grep_search", pattern="S", include="{a,..}/*/kept")]
    assert all(result.is_error for result in await use(FileSearch(root), *calls))
    everything = await use(
        FileSearch(root),
        call("glob_search", pattern="**"),
        call("grep_search", pattern="."),
        call("glob_search", pattern="folder/*"),
    )
    assert texts(everything) == ["sub/inner", "sub/inner", "No matches."]


async def test_links_that_stay_inside_and_the_real_path_work(root, tmp_path):
    (tmp_path / "alias").symlink_to(root)
    paths = ["fine", f"{root}/sub/inner", f"{tmp_path}/alias/sub/inner"]
    got = await use(Filesystem(tmp_path / "alias"), *(attempts(path)[0] for path in paths))
    assert texts(got) == ["1\tinside"] * 3
    await use(Filesystem(root), attempts("fine")[1])
    assert ((root / "fine").is_symlink(), (root / "sub/inner").read_text()) == (True, "x")


@pytest.mark.parametrize("attempt", attempts("sub/kept")[:3], ids=lambda one: one.name)
async def test_a_link_that_appears_after_the_check_leads_nowhere(root, monkeypatch, attempt):
    check = Root.names

    def check_then_swap(self, path):
        names = check(self, path)
        os.rename(root / "sub", root / "moved")
        os.rename(root / "folder", root / "sub")
        return names

    monkeypatch.setattr(Root, "names", check_then_swap)
    (result,) = await use(Filesystem(root), attempt)
    assert result.is_error
    assert "SECRET" not in result.text
