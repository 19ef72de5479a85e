"""Files as people save them, and globs as models write them."""

import os
import random
import re
import subprocess
import sys

import pytest

from enfold_middleware import FileSearch, Filesystem
from enfold_middleware.files._text import replaced
from support.agents import call, texts
from support.files import make, use

pytestmark = pytest.mark.anyio


def grep(pattern, **more):
    return call("grep_search", pattern=pattern, output_mode="content", **more)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("a\r\nb\r\nc", "A\r\nx\r\nB\r\nc"),
        ("a\rb\rc\r", "A\rx\rB\rc\r"),
        ("a\nb\r\nc\n", "A\nx\r\nB\r\nc\n"),
        ("a\r\nb\nc\r\n", "A\r\nx\nB\nc\r\n"),
        ("\ufeffa\r\nb\r\nc\r\n", "\ufeffA\r\nx\r\nB\r\nc\r\n"),
    ],
)
@pytest.mark.parametrize("old", ["a\nb", "a\r\nb"])
async def test_an_edit_matches_what_was_shown_and_keeps_the_line_ends(tmp_path, before, after, old):
    make(tmp_path, {"f": before})
    assert texts(await use(FileSearch(tmp_path), grep("^[ac]$"))) == ["f:1:a\nf:3:c"]
    edit = call("edit_file", file_path="f", old_string=old, new_string="A\nx\nB")
    shown, _ = await use(Filesystem(tmp_path), call("read_file", file_path="f"), edit)
    assert shown.text == "1\ta\n2\tb\n3\tc"
    assert (tmp_path / "f").read_bytes() == after.encode()


def test_random_edits_of_files_with_mixed_line_ends():
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices(["a", "b", "\n", "\r\n"], k=20))
        shown = text.replace("\r\n", "\n")
        old = shown[(start := rng.randrange(20)) : start + rng.randint(1, 5)]
        new = "".join(rng.choices("x\n", k=rng.randrange(5)))
        if old != new:
            edited, _ = replaced(text, old, new, True, 1000)
            assert edited.replace("\r\n", "\n") == shown.replace(old, new)
            if old.count("\n") == new.count("\n"):
                assert re.findall("\r?\n", edited) == re.findall("\r?\n", text)


async def test_a_match_is_ambiguous_whatever_its_line_ends(tmp_path):
    files = Filesystem(make(tmp_path, {"f": "a\nb a\r\nb"}))
    [result] = await use(files, call("edit_file", file_path="f", old_string="a\nb", new_string=""))
    assert "2 times" in result.text


@pytest.mark.parametrize("encoding", ["gbk", "shift_jis", "utf-16", "utf-16-le", "utf-32"])
async def test_a_file_that_is_not_utf8_is_named_as_such(tmp_path, encoding):
    make(tmp_path, {"f": (data := "n = 日本\n".encode(encoding))})
    edit = call("edit_file", file_path="f", old_string="n", new_string="m")
    shown, edited = await use(Filesystem(tmp_path), call("read_file", file_path="f"), edit)
    assert "not UTF-8" in shown.text and "not UTF-8" in edited.text and edited.is_error
    assert (tmp_path / "f").read_bytes() == data


async def test_a_search_names_the_files_in_which_it_may_have_missed(tmp_path):
    make(tmp_path, {"gbk": "a\n日本 b".encode("gbk"), "good": "a\ufffd", "image": b"\x89\0"})
    found = texts(await use(FileSearch(tmp_path), grep("a"), grep("日本"), grep("b")))
    assert [text.endswith("wrongly: gbk.]") for text in found] == [False, True, True]
    make(tmp_path, {"wide": "a".encode("utf-16")})
    assert (await use(FileSearch(tmp_path), grep("a")))[0].text.endswith("wrongly: wide.]")


async def test_globs(tmp_path):
    names = ["a.py", "b.py", "^.py", "{.py", "a,b.md", "[id]/page.js", "i/page.js"]
    cases = {
        "[^a].py": "^.py b.py {.py",
        "[!a^].py": "b.py {.py",
        "[a^].py": "^.py a.py",
        "[{].py": "{.py",
        "{[^a-z{],{a,c}}.py": "^.py a.py",
        "{a[,]b,c}.md": "a,b.md",
        r"\[id\]/*": "[id]/page.js",
        "[id]/*": "[id]/page.js i/page.js",
    }
    search = FileSearch(make(tmp_path, dict.fromkeys(names, "")))
    found = await use(search, *(call("glob_search", pattern=pattern) for pattern in cases))
    assert [" ".join(sorted(text.split())) for text in texts(found)] == [*cases.values()]


async def test_a_malformed_glob_is_an_error(tmp_path):
    globs = [
        "*.{py",
        "*.py}",
        "{a,{b}",
        "[a.py",
        "[].py",
        "[a/b]",
        "[z-a]",
        "[[:alpha:]]*",
        "!*.md",
    ]
    globs += ["*.@(py|md)", "{1..3}.py", "*.py,*.md", r"src\*.py"]
    calls = [c for g in globs for c in (call("glob_search", pattern=g), grep("a", include=g))]
    for result in await use(FileSearch(make(tmp_path, {"a.py": "a"})), *calls):
        assert result.is_error and "cannot be used" in result.text


def test_an_ascii_locale(tmp_path):
    program = r"""
import anyio, sys
from enfold_middleware import FileSearch
from support.agents import call
from support.files import use
calls = [call("grep_search", pattern="\xe9", path=path) for path in ("/", "\xe9")]
found, refused = anyio.run(use, FileSearch(sys.argv[1], use_ripgrep=False), *calls)
assert (found.text, refused.is_error) == ("f", True)
"""
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", program, make(tmp_path, {"f": "é"})], env=env, check=True)
